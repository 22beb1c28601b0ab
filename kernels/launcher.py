"""The host side that every kernel shares: compile-time options, the launch itself, and its outputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from mxshard.formats.recipe import ELEMENTS, Recipe
from mxshard.kernels import direct

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

_variants: dict[tuple[Any, ...], direct.DirectCall] = {}

_SECONDS_TO_COMPILE = 0.15  # loading a kernel from Triton's cache takes far less
_slow_launches = itertools.count(1)

# A CPU build of torch has neither, and never calls a kernel directly.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_empty_on_the_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_empty_on_the_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class KernelConstant(str):
    """Named options, passed to a kernel as one constant.

    It is a string of its fields because Triton writes constants as JSON when a JIT hook is set, as under NVSHMEM.
    """

    def __new__(cls, **fields: float | str | None) -> Any:
        constant = super().__new__(cls, f"{cls.__name__}_" + "_".join(map(str, fields.values())))
        vars(constant).update(fields)
        return constant

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), vars(self)


class KernelFormat(KernelConstant):
    """A recipe as kernels see it: the constant `FORMAT`."""

    rowwise: bool
    colwise: bool
    square: bool
    e5m2: bool
    four_bits: bool
    global_scale: bool
    side: int  # of a block
    floor: bool
    through: str
    native: bool


@functools.cache
def format_of(recipe: Recipe, device: torch.device) -> KernelFormat:
    # Before SM90, Triton converts FP32 to FP8 by way of FP16, which rounds twice.
    native = device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)
    return KernelFormat(
        rowwise="rowwise" in recipe.planes,
        colwise="colwise" in recipe.planes,
        square="square" in recipe.planes,
        e5m2=recipe.element == torch.float8_e5m2,
        four_bits=recipe.format.has_four_bits,
        global_scale=recipe.format.has_global_scale,
        side=max(recipe.format.block),
        floor=recipe.rounding == "floor",
        through=str(recipe.round_through).removeprefix("torch."),
        native=native and not triton.knobs.runtime.interpret,
    )


@contextlib.contextmanager
def _telling_of_compiling(device: torch.device) -> Iterator[None]:
    """Once, after the second slow launch: the first of a process is slow with a full cache too."""
    began = time.monotonic()
    yield
    is_slow = device.type == "cuda" and time.monotonic() - began > _SECONDS_TO_COMPILE
    if is_slow and next(_slow_launches) == 2 and os.environ.get("LOCAL_RANK", "0") == "0":
        message = "mxshard is compiling its kernels, so the first step is slow. Triton keeps them in %s for later runs."
        logging.getLogger("mxshard").warning(message, triton.knobs.cache.dir)


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    *args: Any,
    warps: int = 4,
    stages: int = 3,
    fuses: bool = True,
    registers: int | None = None,
    **constants: Any,
) -> direct.DirectCall | None:
    """Runs `kernel` on the current stream of `device`. `constants` are its last parameters, in their order.

    It returns the direct call, if it made one.
    `traits` holds everything that Triton's CUDA backend compiles a new variant for.
    A descriptor's tile must follow from the constants.
    `fuses` says whether a multiply and an add may be rounded as one.
    `registers` is the most for a thread of NVIDIA's, and must follow from the constants.
    """
    if 0 in grid:
        return None
    if device.type == "cuda" and device.index != current_device():
        with torch.cuda.device(device):
            return launch(
                kernel, grid, device, *args, warps=warps, stages=stages, fuses=fuses, registers=registers, **constants
            )
    traits, words = [id(kernel), device, warps, stages, fuses, *constants.values()], []
    for arg in args:
        if type(arg) is int:
            traits.append((arg == 1, arg % 16 == 0, arg >= 2**31))
        elif arg is not None and isinstance(arg, torch.Tensor):
            dtype, arg = arg.dtype, arg.data_ptr()
            traits.append((dtype, arg % 16 == 0))
        else:
            traits.append(arg.base.dtype if arg is not None and type(arg) is TensorDescriptor else type(arg))
        words.append(arg)
    key = tuple(traits)
    if (call := _variants.get(key)) is None or direct.is_watched():
        assert list(constants) == kernel.arg_names[len(args) :]
        # Triton's default for fusing multiplies and adds differs between releases.
        options = constants | {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": fuses}
        if registers is not None:
            options["maxnreg"] = registers
        if not direct.is_possible(device) or direct.is_watched():
            with _telling_of_compiling(device):
                kernel[grid](*args, **options)
            return None
        with _telling_of_compiling(device):
            call = _variants[key] = direct.compile_variant(kernel, device, args, options)
    x, y, z, *_ = *grid, 1, 1
    call(x, y, z, _current_stream(device.index), *words, *constants.values())
    return call


class Prepared:
    """A launch made again and again on new buffers, its first arguments, which keep their dtype and alignment.

    The kernel sees a buffer of FP8 as bytes.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        device: torch.device,
        *fixed: Any,
        warps: int = 4,
        registers: int | None = None,
        **constants: Any,
    ) -> None:
        self._grid = (*grid, 1, 1, 1)[:3]
        self._index = device.index
        options: dict[str, Any] = {"warps": warps, "registers": registers, **constants}
        self._launch = lambda grid, *first: launch(kernel, grid, device, *first, *fixed, **options)
        self._words = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in fixed]
        self._words += constants.values()
        self._call: direct.DirectCall | None = None

    def __call__(self, *buffers: torch.Tensor | None, **numbers: int) -> None:
        self.over(self._grid[0], *buffers, **numbers)

    def programs_for(self, tokens: int) -> int:
        """Of a kernel whose programs take the tokens in turn, and whose grid is the most that it wants."""
        return min(tokens, self._grid[0])

    def over(self, programs: int, *buffers: torch.Tensor | None, **numbers: int) -> None:
        """With this many programs in the first dimension. The kernel must not be specialised on the `numbers`."""
        grid = programs, self._grid[1], self._grid[2]
        if self._call is not None and self._index == current_device() and not direct.is_watched():
            addresses = [buffer if buffer is None else buffer.data_ptr() for buffer in buffers]
            self._call(*grid, _current_stream(self._index), *addresses, *numbers.values(), *self._words)
        else:
            self._call = self._launch(grid, *map(_as_bytes_if_fp8, buffers), *numbers.values()) or self._call


def allocator_on(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Makes empty tensors from (shape, strides, dtype): on the current GPU as compiled code does, in half the time.

    It takes plain tuples, and no `torch.Size`. So does that of the CPU, where the tests of kernels then show it.
    """
    kind = device.type
    if kind == "cuda" and device.index == current_device():
        return _empty_on_the_current_gpu
    if kind == "cpu":
        return _empty_on_the_cpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _as_bytes_if_fp8(buffer: torch.Tensor | None) -> torch.Tensor | None:
    return buffer.view(torch.uint8) if buffer is not None and buffer.dtype in ELEMENTS else buffer
