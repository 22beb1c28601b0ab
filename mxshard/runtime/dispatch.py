"""Which path a tensor takes, and how an operation is shown to `torch.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# The kernel tests add "cpu", to run the kernels under Triton's interpreter.
TRITON_DEVICES = {"cuda"}

CAPTURED_TOO_EARLY = "mxshard prepares its work in the first step; run an eager step before capturing a CUDA graph"

_LIBRARY = torch.library.Library("mxshard", "FRAGMENT")


# For calls that hold raw addresses or run collectives. Unlike `torch.compiler.disable`, it imports the compiler late.
never_traced = torch._disable_dynamo


def runs_while_traced(function: Callable[[], Any]) -> Callable[[], Any]:
    """What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def are_saved_tensors_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def uses_triton(device: torch.device) -> bool:
    return device.type in TRITON_DEVICES


def is_capturing() -> bool:
    """Whether the current stream's work goes into a CUDA graph, and so has not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_stream(index: int) -> torch.cuda.Stream:
    """That of a GPU, in a tenth of the host time that torch's function takes."""
    return _stream_named(*torch._C._cuda_getCurrentStream(index))


@functools.cache
def _stream_named(number: int, index: int, kind: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=number, device_index=index, device_type=kind)


def is_traced(x: torch.Tensor) -> bool:
    """Some releases of torch trace a tensor subclass's methods only after Dynamo, when `is_compiling()` is false."""
    return torch.compiler.is_compiling() or (type(x) is not torch.Tensor and is_fake(x))


def is_eager(x: torch.Tensor) -> bool:
    """Whether `x` is a plain tensor with memory, and nothing has to be shown the operations on it."""
    return (
        not torch.compiler.is_compiling() and type(x) is torch.Tensor and not (x.is_meta or is_in_torch_dispatch_mode())
    )


def operator(
    fake: Callable[..., Any], mutates: tuple[str, ...] = (), name: str = ""
) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function as `torch.ops.mxshard.<its name>`; `fake` makes its outputs without computing them.

    The operators have no derivative: the first argument is detached, and callers detach any other tensor.
    """

    def register(function: Callable[..., Any]) -> Any:
        own_name = name or function.__name__.lstrip("_")
        _LIBRARY.define(own_name + torch.library.infer_schema(function, mutates_args=mutates))
        _LIBRARY.impl(own_name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mxshard::{own_name}", fake, lib=_LIBRARY)
        registered = getattr(torch.ops.mxshard, own_name).default

        def call(x: torch.Tensor, *args: Any) -> Any:
            # Only a tracer needs the dispatcher, which costs as much host time as a small cast does.
            if not is_eager(x):
                return registered(x.detach(), *args)
            return function(x.detach() if x.requires_grad else x, *args)

        return call

    return register
