"""What the compiler is tracing."""

from __future__ import annotations

import inspect


def tracing_a_checkpoint() -> bool:
    """Called from compiled code, it runs once, while that is traced: is the code inside `torch.utils.checkpoint`?"""
    frame = inspect.currentframe()
    while frame is not None:
        traced = type(frame.f_locals.get("self")).__name__ == "CheckpointHigherOrderVariable"
        if traced or frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


# What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler.
tracing_a_checkpoint._dynamo_marked_constant = True  # type: ignore[attr-defined]
