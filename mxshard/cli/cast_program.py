"""Casts a safetensors checkpoint to MXFP8 in flat shards. Start it with torchrun, or with python for one rank."""

from __future__ import annotations

import argparse
import contextlib
import math
import shutil
import time
from collections import Counter
from functools import partial
from pathlib import Path

import huggingface_hub.utils
import torch

from mxshard.checkpoints.selection import choose_tensors
from mxshard.checkpoints.source import Source, open_source
from mxshard.checkpoints.source_files import WHOLE_FILE, visible_files
from mxshard.checkpoints.storage import is_cast, load_quantized, save_quantized, scratch_beside
from mxshard.cli import weight_batches
from mxshard.cli.weight_batches import Batch, Outcome
from mxshard.cli.world import Parser, World, positive, run
from mxshard.formats.recipe import BLOCKS, DEFAULT, Recipe
from mxshard.tensors.planes import MXTensor

_ELEMENTS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_THROUGH = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _parser() -> Parser:
    parser = Parser("mxshard.cast_checkpoint", __doc__)
    add = parser.add_argument
    add("source", nargs="?", help="a file, an index, a folder, or a hub name (default: a small built-in model)")
    add("--output", type=Path, metavar="FILE", help="write the result here, for mxshard.load_quantized")
    add("--verify", action="store_true", help="on every rank, compare each weight's bytes with its uncut cast")
    add("--exchange", choices=["seams", "grids"], default="seams", help="which scales to all-reduce (default: seams)")
    add("--planes", default=",".join(DEFAULT.planes), help=f"any of {','.join(BLOCKS)} (default: %(default)s)")
    add("--element", choices=_ELEMENTS, default="e4m3", help="default: %(default)s")
    add("--rounding", choices=["up", "floor"], default="up", help="of the scales (default: %(default)s)")
    add("--round-through", choices=_THROUGH, help="round each weight to this dtype first")
    add("--exclude", action="append", metavar="GLOBS", help="weights or modules to leave uncast, beside the usual ones")
    add("--keep", metavar="GLOBS", help="weights or modules to leave uncast, instead of the usual ones; '' for none")
    add("--batch-elements", type=positive, default=1 << 27, metavar="N", help="cast at a time (default: %(default)s)")
    return parser


def _globs(text: str) -> list[str]:
    return [pattern.strip() for pattern in text.split(",") if pattern.strip()]


def _check_output(output: Path, source: Source) -> None:
    """Of the files in the source's folder, only an earlier cast may be replaced."""
    if output.exists() and any(map(output.samefile, source.files)):
        raise ValueError(f"--output {output} is a file of the source; name another")
    if source.folder is None or not output.parent.is_dir() or not output.parent.samefile(source.folder):
        return
    if output.is_file() and not is_cast(output):
        raise ValueError(f"--output {output} is a file of the source; name another")
    if output.name == WHOLE_FILE:
        raise ValueError(f"--output {output} would be loaded in place of the source beside it; name another")


class Job:
    """One rank's part in casting a checkpoint. Construction checks the request, and is not collective."""

    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self.args, self.world = args, world
        planes = tuple(plane.strip() for plane in args.planes.split(","))
        self.recipe = Recipe(planes, _ELEMENTS[args.element], args.rounding, _THROUGH.get(args.round_through))
        self.source = open_source(args.source)
        keep = None if args.keep is None else _globs(args.keep)
        exclude = _globs(",".join(getattr(args, "exclude", None) or ()))
        self.choice = choose_tensors(self.source.tensors, keep, exclude)
        self.weights = self.choice.cast
        self.batches = weight_batches.split(self.weights, args.batch_elements)
        for batch in self.batches:
            weight_batches.check_memory(batch, self.recipe, world)
        self.kept = {name: self.source.tensors[name] for name in self.choice.kept}
        self._width = max(map(len, ["weight", *self.weights]))
        self._scratch: Path | None = None

    def run(self) -> None:
        world, args = self.world, self.args
        world.check_same("the checkpoint's tensors", [(name, x.shape, x.dtype) for name, x in self.weights.items()])
        with contextlib.ExitStack() as cleanup:
            if args.output:
                world.on_first(lambda: self._prepare_output(cleanup))
            world.say(f"Casting {args.source or 'the built-in model'} with {world}, exchanging {args.exchange}")
            for warning in self._warnings():
                world.say(f"warning   {warning}")
            world.say(self._row("weight", "shape", [f"{plane} error" for plane in self.recipe.planes]))
            with world.progress(total=weight_batches.elements(self.weights), unit=" elements", unit_scale=True) as bar:
                outcomes = []
                for index, batch in enumerate(self.batches):
                    outcomes.append(self._cast(index, batch))
                    bar.update(weight_batches.elements(batch))
            self._summarise(outcomes)
            if args.output:
                world.on_first(self._write_output)

    def _warnings(self) -> list[str]:
        files = visible_files(self.source.folder, "*.safetensors") if self.source.folder else []
        unread = [path.name for path in files if path not in self.source.files and not is_cast(path)]
        if not unread:
            return self.choice.warnings
        return [f"not read, since the checkpoint beside them is whole: {', '.join(unread)}", *self.choice.warnings]

    def _cast(self, index: int, batch: Batch) -> Outcome:
        """The batch's figures. Its tensors go to a file of their own, so that memory holds one batch at a time."""
        outcome = weight_batches.cast(batch, self.recipe, self.args.exchange, self.world)
        if self.args.verify:
            self.world.together(partial(weight_batches.verify, batch, outcome.tensors, self.recipe, self.world.device))
        if self.args.output:
            self.world.on_first(lambda: save_quantized(self._part(index), outcome.tensors))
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
        say(f"kept      {len(self.kept)} tensors as they are{reasons}")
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

    def _part(self, index: int) -> Path:
        assert self._scratch is not None
        return self._scratch / f"batch {index}"

    def _prepare_output(self, cleanup: contextlib.ExitStack) -> None:
        output = self.args.output
        _check_output(output, self.source)
        self._scratch = Path(cleanup.enter_context(scratch_beside(output)))
        needed = 2 * weight_batches.quantized_bytes(self.weights, self.recipe) + sum(
            x.nbytes for x in self.kept.values()
        )
        if needed > (free := shutil.disk_usage(self._scratch).free):
            raise OSError(f"--output {output} needs {needed:,} bytes while it is written, and {free:,} are free there")

    def _write_output(self) -> None:
        cast: dict[int, MXTensor | torch.Tensor] = {}
        for index in range(len(self.batches)):
            cast.update({id(self.weights[name]): x for name, x in load_quantized(self._part(index)).items()})
        tensors = {name: cast.get(id(tensor), tensor) for name, tensor in self.source.tensors.items()}
        save_quantized(self.args.output, tensors, self.source.metadata)
        self.world.say(f"wrote     {self.args.output}, {self.args.output.stat().st_size:,} bytes")


def _program(args: argparse.Namespace, world: World) -> None:
    start = time.perf_counter()
    if world.rank:
        huggingface_hub.utils.disable_progress_bars()
    world.together(lambda: Job(args, world)).run()
    world.say(f"time      {time.perf_counter() - start:.1f} s in all")


def main() -> None:
    run(_parser(), _program)
