"""Named ranges in torch's profiler."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

_NO_RANGE = contextlib.nullcontext()


def profiled(phase: str) -> contextlib.AbstractContextManager[Any]:
    """The range `mxshard::<phase>`. A range costs about as much host time as a launch, so only a profiler gets one."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"mxshard::{phase}")
    return _NO_RANGE
