"""Finds the masters of whatever a user passes as `source`."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn

from mxshard.core.handle import handles_of
from mxshard.core.state_dicts import WholeWeightsHandle
from mxshard.fsdp.masters import master_view
from mxshard.runtime.comm import Comm
from mxshard.weights.masters import MasterView
from mxshard.zero.optimizer import ZeroOptimizer

Source = nn.Module | ZeroOptimizer


def view_of(source: Source, group: dist.ProcessGroup | None = None) -> MasterView:
    """Collective, and raises on all ranks if `source` is not one. With no `group`, a plain model is on all ranks."""
    if isinstance(source, ZeroOptimizer):
        view = source.handle.master_view()
    elif isinstance(source, nn.Module):
        view = master_view(source)
        for handle in handles_of(source):
            if isinstance(handle, WholeWeightsHandle):
                its = handle.master_view()
                view = view._replace(masters=view.masters | its.masters, comms=its.comms or view.comms)
    else:
        view = MasterView(source, [], torch.device("cpu"), {})
    given = Comm(group)
    needed = {rank for comm in view.comms if comm.group for rank in dist.get_process_group_ranks(comm.group)}
    if group is not None and (missing := needed - set(dist.get_process_group_ranks(group))):
        raise ValueError(f"group lacks rank {min(missing)}, which shares source with this one; leave group out")
    view = view._replace(comms=view.comms if view.comms and group is None else [given])
    view.together(lambda: _check_source(source))
    return view


def _check_source(source: object) -> None:
    if not isinstance(source, (nn.Module, ZeroOptimizer)):
        raise TypeError(f"source must be a torch.nn.Module or an mxshard.ZeroOptimizer; got {type(source).__name__}")
