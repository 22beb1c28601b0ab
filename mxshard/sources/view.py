"""Finds the masters of whatever a user passes as `source`."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn

from mxshard.fsdp.masters import master_view
from mxshard.runtime.comm import Comm
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import MasterView, owners_of
from mxshard.zero.optimizer import ZeroOptimizer

Source = nn.Module | ZeroOptimizer


def view_of(source: Source, group: dist.ProcessGroup | None = None) -> MasterView:
    """Collective, and raises on all ranks if `source` is not one. With no `group`, a plain model is on all ranks."""
    if isinstance(source, ZeroOptimizer):
        view = source.master_view()
    elif isinstance(source, nn.Module):
        engines = [owner for owner in owners_of(source) if not isinstance(owner, ZeroOptimizer)]
        view = engines[0].master_view()._replace(model=source) if engines else master_view(source)
    else:
        view = MasterView(source, [], torch.device("cpu"), {})
    given = Comm(group)
    needed = {rank for comm in view.comms if comm.group for rank in dist.get_process_group_ranks(comm.group)}
    if group is not None and (missing := needed - set(dist.get_process_group_ranks(group))):
        raise ValueError(f"group lacks rank {min(missing)}, which shares source with this one; leave group out")
    view = view._replace(comms=view.comms if view.comms and group is None else [given])
    view.together(lambda: _check_source(source, view))
    return view


def _check_source(source: Source, view: MasterView) -> None:
    if not isinstance(source, (nn.Module, ZeroOptimizer)):
        raise TypeError(f"source must be a torch.nn.Module or an mxshard.ZeroOptimizer; got {type(source).__name__}")
    if source is view.model and any(isinstance(owner, ZeroOptimizer) for owner in owners_of(view.model)):
        raise ValueError("source is a model whose masters a ZeroOptimizer holds; pass that optimizer as source")
    if any(isinstance(param, ByteBacked) and id(param) not in view.masters for param in view.model.parameters()):
        raise ValueError("source has weights that a ZeroOptimizer left as bytes; make this call before dropping it")
