"""MXFP8 from its definition, in NumPy float64 and ml_dtypes. It shares no code and no bit tricks with mxshard."""

import ml_dtypes
import numpy as np
import oracle_four_bits
import torch

BLOCKS = {"rowwise": (1, 32), "colwise": (32, 1), "square": (32, 32)}
FORMATS = {
    torch.float8_e4m3fn: (ml_dtypes.float8_e4m3fn, 448.0, 8),
    torch.float8_e5m2: (ml_dtypes.float8_e5m2, 57344.0, 15),
}
WIDE = {torch.float32: np.float32, torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}
POWERS = np.ldexp(1.0, np.arange(255) - 127)


def raw(tensor):
    """The bytes of a one-byte tensor."""
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy()


def values(tensor):
    return tensor.detach().cpu().float().numpy()


def block_amax(x, plane):
    h, w = BLOCKS[plane]
    across = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], w), axis=-1)
    return np.maximum.reduceat(across, np.arange(0, x.shape[-2], h), axis=-2)


def spread(grid, plane, shape):
    h, w = BLOCKS[plane]
    return grid[..., np.arange(shape[-2]) // h, :][..., np.arange(shape[-1]) // w]


@np.errstate(all="ignore")
def quantize(tensor, plane, recipe):
    """(data bytes, compact scale bytes) of one plane."""
    element, largest, emax = FORMATS[recipe.element]
    x = values(tensor)
    if recipe.round_through is not None:
        x = x.astype(WIDE[recipe.round_through]).astype(np.float32)
    amax = block_amax(x, plane)
    if recipe.rounding == "up":
        scales = np.searchsorted(POWERS, (amax * np.float32(1 / largest)).astype(np.float64), side="left")
    else:
        scales = np.searchsorted(POWERS, amax.astype(np.float64), side="right") - 1 - emax
    scales = np.where(np.isfinite(amax), scales.clip(0, 254), 255)
    each = spread(scales, plane, x.shape)
    quotient = (x.astype(np.float64) / POWERS[each.clip(max=254)]).clip(-largest, largest)
    data = np.where(each == 255, 0x7F, quotient.astype(element).view(np.uint8))
    return data.astype(np.uint8), scales.astype(np.uint8)


@np.errstate(all="ignore")
def dequantize(data, scales, plane, element, dtype):
    factor = spread(np.append(POWERS, np.nan)[scales], plane, data.shape)
    exact = data.view(FORMATS[element][0]).astype(np.float64) * factor
    return torch.from_numpy(np.ascontiguousarray(exact.astype(WIDE[dtype]).astype(np.float32))).to(dtype)


def round_trip(tensor, plane, recipe, dtype):
    if recipe.element == torch.float4_e2m1fn_x2:
        return oracle_four_bits.round_trip(tensor, recipe, dtype)
    return dequantize(*quantize(tensor, plane, recipe), plane, recipe.element, dtype).to(tensor.device)


def assert_same_bits(actual, expected):
    """Equal bit for bit, except that any NaN equals any other."""
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    a, b = (np.where(np.isnan(v), np.float32("nan"), v).view(np.int32) for v in (values(actual), values(expected)))
    np.testing.assert_array_equal(a, b)


def assert_exact(result, tensor, recipe):
    """`result`, an MXTensor, holds the recipe's planes of the uncut `tensor`, and no others."""
    if recipe.element == torch.float4_e2m1fn_x2:
        return oracle_four_bits.assert_exact(result, tensor, recipe)
    for name in BLOCKS:
        plane = getattr(result, name)
        assert (plane is not None) == (name in recipe.planes)
        if plane is not None:
            data, scales = quantize(tensor, name, recipe)
            assert (plane.data.dtype, plane.scales.dtype) == (recipe.element, torch.float8_e8m0fnu)
            np.testing.assert_array_equal(raw(plane.scales), scales, f"{name} scales", strict=True)
            np.testing.assert_array_equal(raw(plane.data), data, f"{name} data", strict=True)


@np.errstate(all="ignore")
def block_fp8(data, scales, plane):
    """An E4M3 plane under the largest scale of each 128×128 block: (data bytes, FP32 scales, values changed)."""
    each = spread(scales, plane, data.shape).astype(np.int64)
    *stack, rows, cols = data.shape
    largest = each.reshape(*stack, rows // 128, 128, cols // 128, 128).max((-3, -1)).clip(min=1)
    shifts = each - largest.repeat(128, -2).repeat(128, -1)
    exact = np.ldexp(data.view(ml_dtypes.float8_e4m3fn).astype(np.float64), shifts)
    rounded = exact.astype(ml_dtypes.float8_e4m3fn)
    changed = int((rounded.astype(np.float64) != exact).sum())
    codes = np.where(np.isnan(exact), 0x7F, rounded.view(np.uint8)).astype(np.uint8)
    return codes, np.append(POWERS, np.nan)[largest].astype(np.float32), changed
