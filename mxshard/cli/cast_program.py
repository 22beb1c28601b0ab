"""Casts a checkpoint to MXFP8, NVFP4 or MXFP4 in flat shards. Start it with torchrun, or with python for one rank."""

from __future__ import annotations

import argparse
import contextlib
import math
import time
from collections import Counter
from functools import partial
from pathlib import Path

import huggingface_hub.utils
import torch

from mxshard.cli import weight_batches
from mxshard.cli.cast_outputs import FileOutput, FolderOutput
from mxshard.cli.export_options import add_export_options, first_export_option
from mxshard.cli.weight_batches import Batch, Outcome
from mxshard.cli.world import Parser, World, positive, run
from mxshard.exporting.layouts import LAYOUTS
from mxshard.exporting.layouts.layout import DEFAULT_FORMAT, why_the_recipe_does_not_fit
from mxshard.exporting.models.checkpoint_model import model_of_checkpoint
from mxshard.formats.recipe import BLOCKS, DEFAULT, MXFP4, NVFP4, SQUARE, Recipe
from mxshard.policy.checkpoint_selection import choose_tensors
from mxshard.storage.checkpoint import Checkpoint, open_source
from mxshard.storage.checkpoint_files import visible_files
from mxshard.storage.quantized_file import is_cast, local_path

_ELEMENTS = {"e4m3": DEFAULT, "e5m2": Recipe(element=torch.float8_e5m2), "nvfp4": NVFP4, "mxfp4": MXFP4}
_THROUGH = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _parser() -> Parser:
    parser = Parser("mxshard cast", __doc__)
    add = parser.add_argument
    add("source", nargs="?", help="a file, index, folder, hub name or checkpoint of train.py (default: a small model)")
    add("--output", type=Path, metavar="PATH", help="write the result here: a file in format mxshard, or else a folder")
    add("--config", metavar="MODEL", help="a folder or hub name with the configs and tokenizer (default: the source's)")
    add_export_options(parser, "mxshard")
    add("--accept-rounding", action="store_true", help="export even if the cast rounds a small update away")
    add("--verify", action="store_true", help="on every rank, compare each weight's bytes with its uncut cast")
    add("--exchange", choices=["seams", "grids"], default="seams", help="which scales to all-reduce (default: seams)")
    planes = (
        f"rowwise,colwise; rowwise for {DEFAULT_FORMAT} or four bits; square for other exports, or a run of train.py"
    )
    add("--planes", help=f"any of {','.join(BLOCKS)} (default: {planes})")
    add("--element", choices=_ELEMENTS, help="of MXFP8, or a format of four bits (default: that of --format, or e4m3)")
    add("--rounding", choices=["up", "floor"], default="up", help="of the scales (default: %(default)s)")
    add("--round-through", choices=_THROUGH, help="round each weight to this dtype first")
    add("--exclude", action="append", metavar="GLOBS", help="weights or modules to leave uncast, beside the usual ones")
    add("--keep", metavar="GLOBS", help="weights or modules to leave uncast, instead of the usual ones; '' for none")
    add("--batch-elements", type=positive, default=1 << 27, metavar="N", help="cast at a time (default: %(default)s)")
    return parser


def _globs(text: str) -> list[str]:
    return [pattern.strip() for pattern in text.split(",") if pattern.strip()]


def _recipe(args: argparse.Namespace, source: Checkpoint) -> Recipe:
    """A training checkpoint is by default cast as `train.py` casts it."""
    of_the_format = args.format if args.format in _ELEMENTS else "e4m3"
    kind = _ELEMENTS[element := args.element or of_the_format]
    planes = kind.planes
    if not kind.format.has_four_bits and (source.training or args.format in LAYOUTS):
        planes = ("rowwise",) if args.format == DEFAULT_FORMAT and not source.training else SQUARE.planes
    if args.planes is not None:
        planes = tuple(plane.strip() for plane in args.planes.split(","))
    if kind.format.has_global_scale and (args.rounding, args.exchange) != ("up", "seams"):
        raise ValueError(
            "NVFP4 has one way to round its scales, and to exchange them; leave --rounding and --exchange out"
        )
    recipe = Recipe(planes, kind.element, args.rounding, _THROUGH.get(args.round_through), kind.scale)
    if args.format in LAYOUTS and (len(planes) > 1 or element != of_the_format or why_the_recipe_does_not_fit(recipe)):
        raise ValueError(
            f"--format {args.format} holds one plane in {of_the_format}; pass --planes rowwise or square, and leave "
            "--element out"
        )
    return recipe


def _check_format_options(args: argparse.Namespace) -> None:
    if args.format in LAYOUTS:
        if args.output is None:
            raise ValueError(f"--format {args.format} writes a folder; name it with --output")
    elif option := "--config" if args.config else first_export_option(args):
        raise ValueError(f"{option} is for an export; pass --format fp8-block, or another, or leave it out")


class _CheckpointCast:
    """One rank's part in casting a checkpoint. Construction checks the request, and is not collective."""

    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self.args = args
        self.world = world
        _check_format_options(args)
        args.output = args.output and local_path("--output", args.output)
        self.source = open_source(args.source)
        self.recipe = _recipe(args, self.source)
        keep, exclude = None if args.keep is None else _globs(args.keep), _globs(",".join(args.exclude or ()))
        self._output: FileOutput | FolderOutput | None = None
        if args.format in LAYOUTS:
            model = model_of_checkpoint(self.source, args.source, args.config)
            self.choice = choose_tensors(model.tensors, keep, exclude, model.modules, model.unknown)
            self.choice.warnings.extend(model.warnings)
            self._output = FolderOutput(args, self.source, model, self.choice, self.recipe)
        else:
            self.choice = choose_tensors(self.source.tensors, keep, exclude)
            self._output = args.output and FileOutput(args.output, self.source, self.choice, self.recipe)
        self.weights = self.choice.cast
        self.batches = weight_batches.split(self.weights, args.batch_elements, self.recipe)
        for batch in self.batches:
            weight_batches.check_memory(batch, self.recipe, world)
        self.kept = {name: self.source.tensors[name] for name in self.choice.kept}
        self._width = max(map(len, ["weight", *self.weights]))

    def run(self) -> None:
        world, args, output, training = self.world, self.args, self._output, self.source.training
        world.check_same("the checkpoint's tensors", [(name, x.shape, x.dtype) for name, x in self.weights.items()])
        with contextlib.ExitStack() as cleanup:
            if output:
                world.on_first(lambda: output.prepare(cleanup))
            if training:
                world.together(lambda: training.check_share(world.rank, world.size))
            world.say(f"Casting {args.source or 'the built-in model'} with {world}, exchanging {args.exchange}")
            for warning in self._warnings():
                world.say(f"warning   {warning}")
            world.say(self._row("weight", "shape", [f"{plane} error" for plane in self.recipe.planes]))
            with world.progress(total=weight_batches.elements(self.weights), unit=" elements", unit_scale=True) as bar:
                outcomes = []
                for batch in self.batches:
                    outcomes.append(self._cast(batch))
                    bar.update(weight_batches.elements(batch))
            self._summarise(outcomes)
            if output:
                world.on_first(lambda: world.say(output.finish()))

    def _warnings(self) -> list[str]:
        files = visible_files(self.source.folder, "*.safetensors") if self.source.folder else []
        unread = [path.name for path in files if path not in self.source.files and not is_cast(path)]
        if not unread:
            return self.choice.warnings
        return [f"not read, since the checkpoint beside them is whole: {', '.join(unread)}", *self.choice.warnings]

    def _cast(self, batch: Batch) -> Outcome:
        """The batch's figures. Its tensors go to the output, so that memory holds one batch at a time."""
        if self.source.training:
            batch = self.world.together(partial(self.source.load, batch))
        if isinstance(self._output, FolderOutput):
            batch = {name: x.mT.contiguous() if name in self._output.transposed else x for name, x in batch.items()}
        outcome = weight_batches.cast(batch, self.recipe, self.args.exchange, self.world)
        if self.args.verify:
            self.world.together(partial(weight_batches.verify, batch, outcome.tensors, self.recipe, self.world.device))
        if self._output:
            self.world.on_first(partial(self._output.add, outcome.tensors))
        rows = []
        for (name, weight), errors in zip(batch.items(), outcome.errors, strict=True):
            cells = [f"{error:.2%}" if math.isfinite(error) else "not finite" for error in errors]
            rows.append(self._row(name, "x".join(map(str, weight.shape)), cells))
        self.world.say("\n".join(rows))
        return outcome._replace(tensors={})

    def _row(self, name: str, shape: str, cells: list[str]) -> str:
        return f"{name:{self._width}}  {shape:>14}" + "".join(f"{cell:>15}" for cell in cells)

    def _summarise(self, outcomes: list[Outcome]) -> None:
        say, count = self.world.say, weight_batches.elements(self.weights)
        errors = [max(planes) for outcome in outcomes for planes in outcome.errors]
        finite = [error for error in errors if math.isfinite(error)]
        exchanged, gathered, casting, gathering = map(sum, zip(*(outcome[2:] for outcome in outcomes), strict=True))
        size = weight_batches.quantized_bytes(self.weights, self.recipe)
        say(f"cast      {len(self.weights)} weights, {count:,} elements, to {size:,} bytes; batches: {len(outcomes)}")
        if size > (source_size := sum(weight.nbytes for weight in self.weights.values())):
            say(f"note      they had {source_size:,} bytes; one plane, such as --planes square, is smaller than that")
        reasons = "".join(f"; {number} {reason}" for reason, number in Counter(self.choice.kept.values()).items())
        manner = "uncast" if self.args.format in LAYOUTS else "as they are"
        say(f"kept      {len(self.kept)} tensors {manner}{reasons}")
        if finite:
            say(f"error     mean {sum(finite) / len(finite):.2%}, largest {max(finite):.2%}")
        if len(finite) < len(errors):
            say(f"warning   NaN or Inf in {len(errors) - len(finite)} of the weights; those blocks decode to NaN")
        say(f"exchange  {exchanged:,} bytes all-reduced; casting took {casting:.3f} s")
        if self.world.size == 1:
            say("gather    none: one rank holds everything")
        else:
            say(f"gather    {gathered:,} bytes, {gathered / (2 * count):.3f} of BF16; gathering took {gathering:.3f} s")
        if self.args.verify:
            say("verified  on every rank, each weight equals its uncut cast byte for byte")


def _program(args: argparse.Namespace, world: World) -> None:
    start = time.perf_counter()
    if world.rank:
        huggingface_hub.utils.disable_progress_bars()
    world.together(lambda: _CheckpointCast(args, world)).run()
    world.say(f"time      {time.perf_counter() - start:.1f} s in all")


def main(argv: list[str] | None = None) -> None:
    run(_parser(), _program, argv)
