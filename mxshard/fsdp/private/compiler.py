"""What the compiler is tracing."""

from __future__ import annotations

import inspect

from mxshard.runtime.dispatch import runs_while_traced


@runs_while_traced
def tracing_a_checkpoint() -> bool:
    """Called from compiled code, it runs once, while that is traced: is the code inside `torch.utils.checkpoint`?"""
    frame = inspect.currentframe()
    while frame is not None:
        traced = type(frame.f_locals.get("self")).__name__ == "CheckpointHigherOrderVariable"
        if traced or frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
