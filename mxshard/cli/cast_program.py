"""Casts a safetensors checkpoint to MXFP8 in flat shards. Start it with torchrun, or with python for one rank."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import math
import shutil
import time
from functools import partial
from pathlib import Path

import huggingface_hub.utils
import torch

from mxshard.checkpoints.source import Source, open_source
from mxshard.checkpoints.storage import load_quantized, save_quantized, scratch_beside
from mxshard.cli import weight_batches
from mxshard.cli.weight_batches import Batch, Outcome
from mxshard.cli.world import Parser, World, positive, run
from mxshard.formats.recipe import BLOCKS, DEFAULT, INPUTS, Recipe
from mxshard.tensors.planes import MXTensor

_ELEMENTS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_THROUGH = {"bf16": torch.bfloat16, "fp16": torch.float16}
_KEEP = "*embed*,*wte.*,*wpe.*,shared.*,*lm_head*,*router*,*.gate.weight,*bias"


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
    add("--keep", default=_KEEP, metavar="PATTERNS", help="names to leave uncast; '' for none (default: %(default)s)")
    add("--batch-elements", type=positive, default=1 << 27, metavar="N", help="cast at a time (default: %(default)s)")
    return parser


def _choose(source: Source, patterns: str) -> Batch:
    """The weights to cast. Tied ones count once, and are kept if any of their names is."""
    kept = {name for pattern in patterns.split(",") for name in fnmatch.filter(source.tensors, pattern.strip())}
    seen, weights = {id(source.tensors[name]) for name in kept}, {}
    for name, tensor in source.tensors.items():
        if id(tensor) not in seen and tensor.dtype in INPUTS and tensor.dim() > 1 and tensor.numel():
            weights[name] = tensor
            seen.add(id(tensor))
    if not weights:
        raise ValueError(
            f"nothing to cast: no FP32, BF16 or FP16 matrix among the {len(source.tensors)} tensors is outside "
            f"--keep '{patterns}'"
        )
    return weights


class Job:
    """One rank's part in casting a checkpoint. Construction checks the request, and is not collective."""

    def __init__(self, args: argparse.Namespace, world: World) -> None:
        self.args, self.world = args, world
        planes = tuple(plane.strip() for plane in args.planes.split(","))
        self.recipe = Recipe(planes, _ELEMENTS[args.element], args.rounding, _THROUGH.get(args.round_through))
        self.source = open_source(args.source)
        self.weights = _choose(self.source, args.keep)
        self.batches = weight_batches.split(self.weights, args.batch_elements)
        for batch in self.batches:
            weight_batches.check_memory(batch, self.recipe, world)
        cast = set(map(id, self.weights.values()))
        self.kept = {name: tensor for name, tensor in self.source.tensors.items() if id(tensor) not in cast}
        self._width = max(map(len, ["weight", *self.weights]))
        self._scratch: Path | None = None

    def run(self) -> None:
        world, args = self.world, self.args
        world.check_same("the checkpoint's tensors", [(name, x.shape, x.dtype) for name, x in self.weights.items()])
        with contextlib.ExitStack() as cleanup:
            if args.output:
                world.on_first(lambda: self._prepare_output(cleanup))
            world.say(f"Casting {args.source or 'the built-in model'} with {world}, exchanging {args.exchange}")
            world.say(self._row("weight", "shape", [f"{plane} error" for plane in self.recipe.planes]))
            with world.progress(total=weight_batches.elements(self.weights), unit=" elements", unit_scale=True) as bar:
                outcomes = []
                for index, batch in enumerate(self.batches):
                    outcomes.append(self._cast(index, batch))
                    bar.update(weight_batches.elements(batch))
            self._summarise(outcomes)
            if args.output:
                world.on_first(self._write_output)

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
        say(f"kept      {len(self.kept)} tensors as they are")
        if finite:
            say(f"error     mean {sum(finite) / len(finite):.2%}, largest {max(finite):.2%}")
        if len(finite) < len(errors):
            say(f"warning   NaN or Inf in {len(errors) - len(finite)} of the weights; those blocks decode to NaN")
        say(f"exchange  {exchanged:,} bytes all-reduced; casting took {casting:.3f} s")
        say(f"gather    {gathered:,} bytes, {gathered / (2 * count):.3f} of BF16; gathering took {gathering:.3f} s")
        if self.args.verify:
            say("verified  on every rank, each weight equals its uncut cast byte for byte")

    def _part(self, index: int) -> Path:
        assert self._scratch is not None
        return self._scratch / f"batch {index}"

    def _prepare_output(self, cleanup: contextlib.ExitStack) -> None:
        output = self.args.output
        if output.exists() and any(map(output.samefile, self.source.files)):
            raise ValueError(f"--output {output} is a file of the source; name another")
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
