"""Runs a script or a module as it is, with mxshard's callback on every Trainer of transformers, TRL or Lightning.

mxshard run train.py ARGUMENTS
mxshard run --load-frozen -m trl.scripts.sft --config sft.yaml
torchrun --nproc-per-node gpu -m mxshard run train.py ARGUMENTS
"""

from __future__ import annotations

import argparse
import functools
import importlib.abc
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from mxshard.cli.frozen_bases import decode_before_merging, load_the_base_frozen
from mxshard.core.handle import Handle
from mxshard.formats.recipe import MXFP4, NVFP4, NVFP4_SQUARE, SQUARE
from mxshard.integrations.callback import Callback
from mxshard.optim.state import KINDS

_RECIPES = {"square": SQUARE, "nvfp4": NVFP4, "nvfp4-square": NVFP4_SQUARE, "mxfp4": MXFP4}
# The module that defines each framework's `Trainer`, and the one that has its callback.
_TRAINERS = {
    "transformers.trainer": "mxshard.integrations.transformers",
    "lightning.pytorch.trainer.trainer": "mxshard.integrations.lightning",
    "pytorch_lightning.trainer.trainer": "mxshard.integrations.lightning",
}


class _AfterImport(importlib.abc.MetaPathFinder):
    """The script imports its framework itself, since it may first set variables that the import reads."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._action(module))
        return spec


def _add_the_callback(module: Any, options: dict[str, Any]) -> None:
    initialise = module.Trainer.__init__

    @functools.wraps(initialise)
    def initialise_with_the_callback(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        importlib.import_module(_TRAINERS[module.__name__]).add_to(self, options)

    module.Trainer.__init__ = initialise_with_the_callback


@functools.cache
def _say_if_nothing_is_cast() -> None:
    """Once: at the first step, or else at the end."""
    if not Handle.were_any_attached and os.environ.get("LOCAL_RANK", "0") == "0":
        cause = "no Trainer of transformers, TRL or Lightning has run in this process"
        print(f"mxshard: no model was cast, since {cause}. In your own loop, call mxshard.enable.", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("mxshard run", None, __doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--recipe", choices=_RECIPES, help="default: square")
    parser.add_argument("--exclude", action="append", metavar="GLOB", help="weights that are not cast; may be repeated")
    parser.add_argument("--compute", choices=["auto", "fp8", "decoded"], help="default: auto")
    parser.add_argument("--gradients", choices=["exact", "mxfp8"], help="default: exact")
    parser.add_argument("--frozen", choices=["masters", "mxfp8", "nvfp4", "mxfp4"], help="default: masters")
    parser.add_argument("--load-frozen", action="store_true", help="load the first model with mxshard.from_pretrained")
    parser.add_argument("--ranks-per-node", type=int, metavar="N", help="for the two hops of MXFP8 gradients")
    parser.add_argument("--optimizer-state", choices=KINDS, help="use mxshard.AdamW in place of torch's")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, and not a script")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENTS]")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options = {name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None}
    is_module, command = options.pop("is_module"), options.pop("command")
    if (loads_frozen := options.pop("load_frozen")) and options.get("frozen") == "masters":
        parser.error("--load-frozen keeps no masters of the base; leave --frozen out, or name a format")
    command = command[command[:1] == ["--"] :]
    if not command or not (is_module or Path(command[0]).is_file()):
        parser.error(f"{command[0]} is not a file; for a module, use -m" if command else "name a script, or -m MODULE")
    if "recipe" in options:
        options["recipe"] = _RECIPES[options["recipe"]]
    try:
        Callback(**options)
    except ValueError as error:
        parser.error(str(error))
    sys.path.insert(0, os.getcwd() if is_module else str(Path(command[0]).resolve().parent))
    if is_module and not importlib.util.find_spec(command[0].partition(".")[0]):
        parser.error(f"there is no module {command[0]}; install it, or for a script leave -m out")
    actions: dict[str, Callable[[Any], None]] = {"peft.tuners.tuners_utils": decode_before_merging}
    actions |= dict.fromkeys(_TRAINERS, functools.partial(_add_the_callback, options=options))
    if loads_frozen:
        actions["transformers.modeling_utils"] = functools.partial(load_the_base_frozen, options=options)
    for name, action in actions.items():
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, _AfterImport(name, action))
    register_optimizer_step_pre_hook(lambda *_: _say_if_nothing_is_cast())
    sys.argv = command
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    _say_if_nothing_is_cast()
