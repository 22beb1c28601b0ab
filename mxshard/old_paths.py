"""The modules of earlier releases that have moved. Imports and pickles that name them find their contents here."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

import torch

# The modules that kept their file names, by their old package and their new one.
_SAME_FILE_NAME = {
    ("", "cli"): ["selfcheck", "world"],
    ("", "formats"): ["recipe"],
    ("", "optim"): ["adamw"],
    ("", "policy"): ["report", "selection"],
    ("", "runtime"): ["checks", "comm", "dispatch"],
    ("", "sharded"): ["assembly", "caster", "exchange", "pipeline", "plan", "shards", "stages"],
    ("", "tensors"): ["ops", "per_head", "per_tensor", "reference", "rows"],
    ("checkpoints.", "exporting"): ["exporter", "exports", "folder_writer", "weight_stream"],
    ("checkpoints.", "exporting.models"): ["architecture", "built_in_llama", "transformers_models"],
    ("checkpoints.", "storage"): ["manifest"],
    ("training.", "optim"): ["adamw", "after_step"],
    ("training.", "policy"): ["report"],
    ("zero.", "zero.state"): ["flat_slice"],
}
# Each old module, and the modules that now hold its contents. A package comes before its modules.
MOVED = {
    "batches": ["cli.weight_batches"],
    "layout": ["formats.blocks", "formats.ranges"],
    "matmul": ["tensors.gemm"],
    "packet": ["sharded.packet", "formats.ranges"],
    "partial": ["sharded.three_steps"],
    "source": ["storage.checkpoint"],
    "step": ["optim.after_step"],
    "swizzle": ["tensors.scale_layouts"],
    "tensor": ["tensors.planes"],
    "zero.piece": ["zero.state.flat_slice"],
    "checkpoints": [],
    "checkpoints.export_report": ["exporting.report"],
    "checkpoints.source": ["storage.checkpoint"],
    "checkpoints.source_files": ["storage.checkpoint_files"],
    "checkpoints.storage": ["storage.quantized_file"],
    "training": [],
    "training.compute": ["policy.options", "compute.choice"],
} | {old + name: [f"{new}.{name}"] for (old, new), names in _SAME_FILE_NAME.items() for name in names}
_RENAMED = {"Piece": "FlatSlice", "Source": "Checkpoint", "Target": "PlanePart"}
_PICKLED = ["recipe.Recipe", "tensor.MXTensor", "tensor.Plane", "zero.piece.Piece", "zero.flat_slice.FlatSlice"]


class _MovedModule(types.ModuleType):
    """Imports the new modules only when a name is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__" or not name.startswith("__"):
            contents: dict[str, Any] = {}
            for home in MOVED[self.__name__.removeprefix("mxshard.")]:
                contents |= vars(importlib.import_module(f"mxshard.{home}"))
            contents["__all__"] = [each for each in contents if not each.startswith("_")]
            for current in (name, _RENAMED.get(name)):
                if current in contents:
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
