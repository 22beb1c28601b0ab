"""A pickle finds a class by its module and its name, so both are a stored format.

A class is pickled as `mxshard.NAME`, wherever it is defined. Releases before 0.3 stored the defining module.
"""

from __future__ import annotations

import importlib
import sys
import types
import typing

import torch

# Each class that can be pickled, by its public name, and the names under which earlier releases stored it.
_STORED_AS: dict[str, list[str]] = {
    "AdamW": [],
    "ExportReport": ["checkpoints.export_report.ExportReport", "exporting.report.ExportReport"],
    "FlatSlice": ["zero.piece.Piece", "zero.flat_slice.FlatSlice", "zero.state.flat_slice.FlatSlice"],
    "Fragment": ["caster.Fragment", "sharded.caster.Fragment"],
    "Health": ["weights.health.Health"],
    "MXShard": ["caster.MXShard", "sharded.caster.MXShard"],
    "MXTensor": ["tensor.MXTensor", "tensors.planes.MXTensor"],
    "Plane": ["tensor.Plane", "tensors.planes.Plane"],
    "Recipe": ["recipe.Recipe", "formats.recipe.Recipe"],
    "Report": ["report.Report", "training.report.Report", "policy.report.Report"],
    "Shard": ["shards.Shard", "sharded.shards.Shard"],
    "WeightHealth": ["weights.health.WeightHealth"],
}


def register_stored_names() -> None:
    """Lets `pickle.load`, and `torch.load` with `weights_only=True`, find each class under every name it has had."""
    for public_name, stored_names in _STORED_AS.items():
        kind = getattr(sys.modules["mxshard"], public_name)
        # Annotations are looked up in the class's module, so they are resolved before that changes.
        hints = typing.get_type_hints(kind)
        kind.__annotations__ = {field: hints[field] for field in kind.__annotations__}
        kind.__module__ = "mxshard"
        torch.serialization.add_safe_globals([kind])
        for stored_name in stored_names:
            path, _, name = f"mxshard.{stored_name}".rpartition(".")
            setattr(_module(path), name, kind)
            torch.serialization.add_safe_globals([(kind, f"{path}.{name}")])
    _decode_entries.__module__ = "mxshard.zero.plane_parameters"
    vars(_module(_decode_entries.__module__))[_decode_entries.__name__] = _decode_entries


def _decode_entries(*_: object) -> None:
    """A state-dict hook that earlier releases left on models. A pickled model's weights are decoded already."""


def _module(path: str) -> types.ModuleType:
    """The module, or an empty one in its place if it is gone. Pickle also imports the packages above it."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError:
        _module(path.rpartition(".")[0])
        return sys.modules.setdefault(path, types.ModuleType(path))
