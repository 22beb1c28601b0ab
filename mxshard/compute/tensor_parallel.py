"""FP8 products for an `nn.Linear` whose weight is a DTensor.

A DTensor hands its local weight only single products, and the weight's gradient is not among them. So the layer
multiplies the local tensors, and gives the result the placements that DTensor would.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def _placements(x: Placement, weight: Placement, last: int) -> tuple[Placement, Placement, Placement, Placement]:
    """On one dimension of the mesh: those of the input, its gradient, the weight's gradient, and the output."""
    if weight.is_shard(0):
        return Replicate(), Partial(), weight, Shard(last)
    if weight.is_shard():
        return Shard(last), Shard(last), weight, Partial()
    if x.is_shard() and not x.is_shard(last):  # the tokens are cut, as under sequence parallelism
        return x, x, Partial(), x
    return Replicate(), Replicate(), weight, Replicate()


def local_linear(input: DTensor, weight: DTensor, bias: Tensor | None, product: Callable[..., Tensor]) -> Tensor:
    """`product` multiplies the local input by the local weight."""
    pairs = zip(input.placements, weight.placements, strict=True)
    of_input, of_input_grad, of_weight_grad, of_output = zip(
        *[_placements(*pair, input.dim() - 1) for pair in pairs], strict=True
    )
    x = input.redistribute(placements=of_input).to_local(grad_placements=of_input_grad)
    local = product(x, weight.to_local(grad_placements=of_weight_grad))
    shape, strides = (*input.shape[:-1], weight.shape[0]), [1]
    for side in shape[:0:-1]:
        strides.insert(0, strides[0] * side)
    output = DTensor.from_local(local, weight.device_mesh, of_output, shape=shape, stride=tuple(strides))  # type: ignore[arg-type]
    return output if bias is None else output + bias.to(output.dtype)
