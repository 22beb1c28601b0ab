"""Calls a compiled variant of a kernel without Triton's dispatch, which takes longer than a small cast."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

# Takes the three sides of the grid, the stream, and all of the kernel's arguments, with addresses for its tensors.
DirectCall = Callable[..., None]

# The direct call relies on how these releases specialise and pass arguments. Others take Triton's own launch.
_KNOWN_RELEASES = "3.6.", "3.7.", "3.8.", "3.9."
# This one runs the C compiler for each kernel's launcher, a third of a first step. torch has one for any kernel.
_BUILDS_LAUNCHERS = "3.6."
_TYPE_CODES = {"i32": "i", "i64": "l", "u64": "K", "u1": "I", "fp32": "f"}
_ADDRESS = "O"


def is_watched() -> bool:
    """Whether a profiler has hooked Triton's launches, which a direct call would not tell."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def is_possible(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and triton.__version__.startswith(_KNOWN_RELEASES)


def compile_variant(kernel: Any, device: torch.device, args: tuple[Any, ...], options: dict[str, Any]) -> DirectCall:
    """It launches nothing."""
    variant = kernel.warmup(*args, grid=(1,), **options)
    has_descriptors = any(type(arg) is TensorDescriptor for arg in args)
    if triton.__version__.startswith(_BUILDS_LAUNCHERS) and not has_descriptors:
        return _with_torchs_launcher(variant, device)
    run = variant.run  # which loads the function
    header = variant.function, variant.packed_metadata, None, None, None
    return lambda x, y, z, stream, *words: run(x, y, z, stream, *header, *words)


@functools.cache
def _with_torchs_launcher(variant: Any, device: torch.device) -> DirectCall:
    launcher = torch._C._StaticCudaLauncher
    warps, shared = variant.metadata.num_warps, variant.metadata.shared
    (cubin,) = (path for name, path in variant.metadata_group.items() if name.endswith(".cubin"))
    function, _, _ = launcher._load_kernel(cubin, variant.name, shared, device.index)
    kinds = {place: kind for place, kind in enumerate(variant.src.signature.values()) if kind != "constexpr"}
    # The last two are Triton's scratch buffers, which no kernel here uses.
    codes = "".join(_ADDRESS if kind[0] == "*" else _TYPE_CODES[kind] for kind in kinds.values()) + 2 * _ADDRESS
    passed, launch = operator.itemgetter(*kinds, -1, -1), launcher._launch_kernel
    return lambda x, y, z, stream, *words: launch(function, x, y, z, warps, shared, codes, passed((*words, 0)), stream)
