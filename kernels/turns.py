"""Programs that stay on their multiprocessor and take tokens in turn.

One that holds a wide token in registers fills its multiprocessor, and would leave the memory idle while it computes. In
a loop of three stages, Triton copies its next two tokens into shared memory meanwhile. Two stages are slower than one.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

ONE_FOR_EACH_TOKEN = 2**31 - 1  # the most programs of a launch
_STAGES = 3
_SPARE_BYTES = 24 * 1024  # of shared memory, for reductions and changes of layout
_PREFETCH_BY_ONE_THREAD = tl.constexpr(
    "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


class DeviceFacts(NamedTuple):
    multiprocessors: int
    major: int  # the first number of its capability
    shared_bytes: int  # the most that one program can have


@functools.cache
def device_facts(device: torch.device) -> DeviceFacts:
    if device.type != "cuda":  # so that Triton's interpreter takes turns too
        return DeviceFacts(3, 0, 227 * 1024)
    properties: Any = torch.cuda.get_device_properties(device)
    shared_bytes = 0 if torch.version.hip else properties.shared_memory_per_block_optin
    return DeviceFacts(properties.multi_processor_count, properties.major, shared_bytes)


def stages_for(device: torch.device, token_bytes: int) -> int:
    """For a loop that loads so many bytes in each turn."""
    return _STAGES if (_STAGES - 1) * token_bytes + _SPARE_BYTES <= device_facts(device).shared_bytes else 1


def one_wave(device: torch.device, warps: int, warps_of_a_multiprocessor: int) -> int:
    """How many programs of so many warps fill the device."""
    return device_facts(device).multiprocessors * max(warps_of_a_multiprocessor // warps, 1)


@triton.jit
def prefetch(row: tl.tensor, count: tl.tensor, is_wanted: tl.tensor, FORMAT: tl.constexpr) -> None:
    """Asks the L2 cache for a row, where the stages of a loop cannot bring it."""
    if FORMAT.native:
        address = row.to(tl.int64)
        size = count * (row.dtype.element_ty.primitive_bitwidth // 8)
        if is_wanted & ((address | size) % 16 == 0):
            tl.inline_asm_elementwise(_PREFETCH_BY_ONE_THREAD, "=&r,l,r", [address, size], tl.int32, False, pack=1)
