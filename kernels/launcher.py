"""The host side that every kernel shares: compile-time options, and the launch itself."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime import driver

from mxshard.formats.recipe import Recipe

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# The direct call relies on how these releases specialise and pass arguments. Others take Triton's own launch.
_DIRECT_RELEASES = "3.6.", "3.7.", "3.8.", "3.9."

_variants: dict[tuple[Any, ...], Any] = {}


class KernelConstant(str):
    """Named options, passed to a kernel as one constant.

    It is a string of its fields because Triton writes constants as JSON when a JIT hook is set, as under NVSHMEM.
    """

    def __new__(cls, **fields: int | str) -> Any:
        constant = super().__new__(cls, f"{cls.__name__}_" + "_".join(map(str, fields.values())))
        vars(constant).update(fields)
        return constant

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), vars(self)


class Format(KernelConstant):
    """A recipe as kernels see it: the constant `FORMAT`."""

    rowwise: bool
    colwise: bool
    square: bool
    e5m2: bool
    floor: bool
    through: str
    native: bool


@functools.cache
def format_of(recipe: Recipe, device: torch.device) -> Format:
    # Before SM90, Triton converts FP32 to FP8 by way of FP16, which rounds twice.
    native = device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)
    return Format(
        rowwise="rowwise" in recipe.planes,
        colwise="colwise" in recipe.planes,
        square="square" in recipe.planes,
        e5m2=recipe.element == torch.float8_e5m2,
        floor=recipe.rounding == "floor",
        through=str(recipe.round_through).removeprefix("torch."),
        native=native and not triton.knobs.runtime.interpret,
    )


def _is_current(device: torch.device) -> bool:
    return device.type != "cuda" or device.index == torch.cuda.current_device()


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, warps: int = 4, **constants: Any
) -> Any | None:
    """Runs `kernel` on the current stream of `device`. `constants` are its last parameters, in their order.

    Triton's own dispatch costs more host time than a small cast takes, so a variant that has run once is called
    directly, and returned. `traits` holds everything that Triton's CUDA backend compiles a new variant for.
    """
    if 0 in grid:
        return None
    if not _is_current(device):
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *args, warps=warps, **constants)
    traits, words = [id(kernel), device, warps, *constants.values()], []
    for arg in args:
        if type(arg) is int:
            traits.append((arg == 1, arg % 16 == 0, arg >= 2**31))
        elif arg is not None and isinstance(arg, torch.Tensor):
            dtype, arg = arg.dtype, arg.data_ptr()
            traits.append((dtype, arg % 16 == 0))
        else:
            traits.append(type(arg))
        words.append(arg)
    key = tuple(traits)
    if (variant := _variants.get(key)) is not None:
        variant[(*grid, 1, 1)](*words, *constants.values(), stream=driver.active.get_current_stream(device.index))
        return variant
    assert list(constants) == kernel.arg_names[len(args) :]
    # Triton's default for fusing multiplies and adds differs between releases.
    variant = kernel[grid](*args, **constants, num_warps=warps, enable_fp_fusion=True)
    if device.type == "cuda" and torch.version.hip is None and triton.__version__.startswith(_DIRECT_RELEASES):
        _variants[key] = variant
    return _variants.get(key)


class Prepared:
    """A launch made again and again on new buffers, its first arguments, which keep their dtype and alignment."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: torch.device, *fixed: Any, warps: int = 4, **constants: Any
    ) -> None:
        self._grid, self._device = grid, device
        self._launch = lambda *buffers: launch(kernel, grid, device, *buffers, *fixed, warps=warps, **constants)
        self._words = (
            *(arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in fixed),
            *constants.values(),
        )
        self._direct: Any = None

    def __call__(self, *buffers: torch.Tensor) -> None:
        if self._direct is not None and _is_current(self._device):
            stream = driver.active.get_current_stream(self._device.index)
            self._direct(*map(torch.Tensor.data_ptr, buffers), *self._words, stream=stream)
        elif (variant := self._launch(*buffers)) is not None:
            self._direct = variant[(*self._grid, 1, 1)]
