"""NVFP4 and MXFP4 from their definitions, in NumPy and ml_dtypes. It shares no code and no bit tricks with mxshard."""

import ml_dtypes
import numpy as np
import torch

F32, E2M1, E4M3 = np.float32, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
LARGEST = np.finfo(F32).max
WIDE = {torch.float32: F32, torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}
POWERS = np.ldexp(1.0, np.arange(255) - 127)


def is_nvfp4(recipe):
    return recipe.scale == torch.float8_e4m3fn


def block_of(recipe):
    side = 16 if is_nvfp4(recipe) else 32
    return (side if recipe.planes == ("square",) else 1), side


def values(tensor, recipe):
    x = tensor.detach().cpu().float().numpy()
    return x if recipe.round_through is None else x.astype(WIDE[recipe.round_through]).astype(F32)


def spread(grid, recipe, shape):
    h, w = block_of(recipe)
    return grid[..., np.arange(shape[-2]) // h, :][..., np.arange(shape[-1]) // w]


@np.errstate(all="ignore")
def global_scale(tensors, recipe):
    amax = np.max([np.abs(values(each, recipe)).max((-2, -1)) for each in tensors], axis=0)
    scale = np.where(amax == 0, 1, np.minimum(F32(2688) / amax, LARGEST))
    return np.where(np.isfinite(amax), scale, np.nan).astype(F32)


@np.errstate(all="ignore")
def quantize(tensor, recipe, fused_with=()):
    """(a code for each element, scale bytes, global scales or None)"""
    x, (h, w) = values(tensor, recipe), block_of(recipe)
    across = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], w), axis=-1)
    amax = np.maximum.reduceat(across, np.arange(0, x.shape[-2], h), axis=-2)
    if is_nvfp4(recipe):
        of_matrices = global_scale([tensor, *fused_with], recipe)
        g = of_matrices[..., None, None]
        scale = np.minimum(amax * (g * F32(1 / 6)), 448).astype(E4M3)
        is_nan = np.isnan(g) | ~np.isfinite(amax)
        scales = np.where(is_nan, 0x7F, scale.view(np.uint8))
        scaled = x * spread(np.minimum(F32(1) / (scale.astype(F32) * (F32(1) / g)), LARGEST), recipe, x.shape)
        assert scaled.dtype == F32
    else:
        if recipe.rounding == "up":
            scales = np.searchsorted(6 * POWERS, amax.astype(np.float64), side="left")
        else:
            scales = np.searchsorted(4 * POWERS, amax.astype(np.float64), side="right") - 1
        of_matrices, is_nan = None, ~np.isfinite(amax)
        scaled = x / spread(POWERS[scales.clip(0, 254)], recipe, x.shape)
        scales = np.where(is_nan, 255, scales.clip(0, 254))
    codes = np.where(spread(is_nan, recipe, x.shape), 0, scaled.clip(-6, 6).astype(E2M1).view(np.uint8))
    return codes.astype(np.uint8), scales.astype(np.uint8), of_matrices


def packed(codes):
    """Each row starts a new byte, and an even column takes the low half."""
    pairs = np.zeros((*codes.shape[:-1], (codes.shape[-1] + 1) // 2), np.uint8)
    pairs += codes[..., 0::2]
    pairs[..., : codes.shape[-1] // 2] += 16 * codes[..., 1::2]
    return pairs


@np.errstate(all="ignore")
def dequantize(codes, scales, of_matrices, recipe, dtype):
    if of_matrices is None:
        factor = np.append(POWERS, np.nan)[scales].astype(F32)
    else:
        factor = scales.view(E4M3).astype(F32) / of_matrices[..., None, None]
    product = codes.view(E2M1).astype(F32) * spread(factor, recipe, codes.shape)
    return torch.from_numpy(np.ascontiguousarray(product.astype(WIDE[dtype]).astype(F32))).to(dtype)


def round_trip(tensor, recipe, dtype, fused_with=()):
    return dequantize(*quantize(tensor, recipe, fused_with), recipe, dtype).to(tensor.device)


def assert_exact(result, tensor, recipe, fused_with=()):
    """`result`, an MXTensor, is the cast of the uncut `tensor`, under the global scale that it shares with others."""
    assert tuple(result.planes) == recipe.planes
    (plane,), (codes, scales, of_matrices) = result.planes.values(), quantize(tensor, recipe, fused_with)
    assert (plane.data.dtype, plane.scales.dtype, plane.shape) == (recipe.element, recipe.scale, tensor.shape)
    if of_matrices is None:
        assert plane.global_scale is None
    else:
        np.testing.assert_array_equal(plane.global_scale.cpu().numpy(), of_matrices, "global scales", strict=True)
    for what, ours, theirs in (("scales", plane.scales, scales), ("data", plane.data, packed(codes))):
        np.testing.assert_array_equal(ours.view(torch.uint8).cpu().numpy(), theirs, what, strict=True)
