"""The modules of earlier releases that have moved. Imports and pickles that name them find their contents here."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

import torch

# Each old module, and the modules that now hold its contents.
MOVED = {
    "adamw": ["optim.adamw"],
    "assembly": ["sharded.assembly"],
    "batches": ["cli.weight_batches"],
    "caster": ["sharded.caster"],
    "checks": ["runtime.checks"],
    "comm": ["runtime.comm"],
    "dispatch": ["runtime.dispatch"],
    "exchange": ["sharded.exchange"],
    "layout": ["formats.blocks", "formats.ranges"],
    "matmul": ["tensors.gemm"],
    "ops": ["tensors.ops"],
    "packet": ["sharded.packet", "formats.ranges"],
    "partial": ["sharded.three_steps"],
    "per_head": ["tensors.per_head"],
    "per_tensor": ["tensors.per_tensor"],
    "pipeline": ["sharded.pipeline"],
    "plan": ["sharded.plan"],
    "recipe": ["formats.recipe"],
    "reference": ["tensors.reference"],
    "report": ["policy.report"],
    "rows": ["tensors.rows"],
    "selection": ["policy.selection"],
    "selfcheck": ["cli.selfcheck"],
    "shards": ["sharded.shards"],
    "source": ["storage.checkpoint"],
    "stages": ["sharded.stages"],
    "step": ["optim.after_step"],
    "swizzle": ["tensors.scale_layouts"],
    "tensor": ["tensors.planes"],
    "world": ["cli.world"],
    "zero.piece": ["zero.state.flat_slice"],
    "zero.flat_slice": ["zero.state.flat_slice"],
    "checkpoints": [],
    "checkpoints.architecture": ["exporting.models.architecture"],
    "checkpoints.built_in_llama": ["exporting.models.built_in_llama"],
    "checkpoints.export_report": ["exporting.report"],
    "checkpoints.exporter": ["exporting.exporter"],
    "checkpoints.exports": ["exporting.exports"],
    "checkpoints.folder_writer": ["exporting.folder_writer"],
    "checkpoints.manifest": ["storage.manifest"],
    "checkpoints.source": ["storage.checkpoint"],
    "checkpoints.source_files": ["storage.checkpoint_files"],
    "checkpoints.storage": ["storage.quantized_file"],
    "checkpoints.transformers_models": ["exporting.models.transformers_models"],
    "checkpoints.weight_stream": ["exporting.weight_stream"],
    "training": [],
    "training.adamw": ["optim.adamw"],
    "training.after_step": ["optim.after_step"],
    "training.compute": ["policy.options", "compute.choice"],
    "training.report": ["policy.report"],
}
_RENAMED = {"Piece": "FlatSlice", "Target": "PlanePart"}
_PICKLED = ["recipe.Recipe", "tensor.MXTensor", "tensor.Plane", "zero.piece.Piece", "zero.flat_slice.FlatSlice"]


class _MovedModule(types.ModuleType):
    """Imports the new modules only when a name is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__" or not name.startswith("__"):
            contents: dict[str, Any] = {}
            for home in MOVED[self.__name__.removeprefix("mxshard.")]:
                contents |= vars(importlib.import_module(f"mxshard.{home}"))
            contents["__all__"] = [each for each in contents if not each.startswith("_")]
            if (current := _RENAMED.get(name, name)) in contents:
                return contents[current]
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def install() -> None:
    for old in MOVED:
        path = f"mxshard.{old}"
        sys.modules[path] = _MovedModule(path)
        package, _, leaf = path.rpartition(".")
        vars(sys.modules[package]).setdefault(leaf, sys.modules[path])  # `mxshard.matmul` stays the function
    for old in _PICKLED:
        module, _, name = f"mxshard.{old}".rpartition(".")
        torch.serialization.add_safe_globals([(getattr(sys.modules[module], name), f"{module}.{name}")])
