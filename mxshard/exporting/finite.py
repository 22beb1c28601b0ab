"""The refusal to publish a NaN or an Inf."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked


def check_finite(tensors: Mapping[str, Plane | Tensor], buffers: Collection[str] = ()) -> None:
    """Waits for the device once. `buffers` may hold an Inf, as masks and the bounds of a clamp do, but no NaN."""
    sizes = {name: size for name, each in tensors.items() if (size := _largest_size(each)) is not None}
    if not sizes:
        return
    device = next(iter(sizes.values())).device
    on_host = torch.stack([size.to(device) for size in sizes.values()]).tolist()
    faulty = [
        name
        for name, size in zip(sizes, on_host, strict=True)
        if math.isnan(size) or (math.isinf(size) and name not in buffers)
    ]
    if faulty:
        raise ValueError(
            f"there is a NaN or Inf in {len(faulty)} of the weights: {', '.join(faulty[:8])}. "
            "Use a checkpoint from before the run diverged."
        )


def _largest_size(tensor: Plane | Tensor) -> Tensor | None:
    """A number that is NaN or Inf if a value is. None for a tensor that can hold neither."""
    if not math.prod(tensor.shape):
        return None
    if isinstance(tensor, (Plane, ByteBacked)):
        format = tensor.format if isinstance(tensor, Plane) else tensor.encoding.format
        if format.has_float_scales:
            return tensor.scales.abs().max()
        return torch.where(tensor.scales.view(torch.uint8).max() < format.nan_scale, 0.0, math.nan)
    if not tensor.is_floating_point() or tensor.dtype == torch.float4_e2m1fn_x2:
        return None
    values = tensor.detach().float() if tensor.itemsize == 1 else tensor.detach()
    lowest, highest = values.aminmax()
    return highest.maximum(-lowest)
