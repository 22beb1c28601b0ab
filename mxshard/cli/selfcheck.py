"""Quick checks that this installation gives the right bytes on this device. Each raises a ValueError if not."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from mxshard.cli.weight_batches import differs
from mxshard.formats.format import ROW_BLOCK, SQUARE_FORMAT
from mxshard.formats.recipe import BLOCKS, SQUARE, Recipe
from mxshard.fsdp.enable import enable_fsdp
from mxshard.sharded.caster import ShardCaster
from mxshard.sharded.shards import Shard
from mxshard.sharded.three_steps import amax_grids, compute_scales, partial_amax, partial_cast
from mxshard.tensors.planes import MXTensor, quantize
from mxshard.zero.optimizer import ZeroOptimizer

# The first values of a rowwise block whose others are zero, its scale byte, and the first of its data bytes.
_VECTORS = [
    ([0.0, -0.0], 0, "00 80"),
    ([1.0, -0.3], 119, "78 ea"),
    ([448.0, 17.0, 19.0], 127, "7e 58 5a"),
    ([448 + 2**-15], 128, "76"),
    ([9e-40], 0, "22"),
    ([3e38], 247, "76"),
    ([math.nan, 1.0], 255, "7f 7f"),
]
_RECIPE = Recipe(tuple(BLOCKS))


def _weights() -> list[Tensor]:
    """Ragged and stacked, with magnitudes so varied that a missed element changes its block's scale."""
    generator, weights = torch.Generator().manual_seed(0), []
    for shape in [(200, 330), (3, 70, 96), (2, 64)]:
        values, exponents = torch.randn(2, *shape, generator=generator)
        weights.append(values * torch.exp2(3 * exponents))
    weights[0][100, 165] = math.nan
    return weights


def known_vectors(device: torch.device) -> None:
    blocks = torch.tensor([values + [0.0] * (ROW_BLOCK - len(values)) for values, _, _ in _VECTORS], device=device)
    codes, scale_bytes = quantize(blocks, Recipe(("rowwise",))).planes["rowwise"].bytes()
    for (scale,), data, (values, *expected) in zip(scale_bytes.tolist(), codes.tolist(), _VECTORS, strict=True):
        if (found := [scale, bytes(data[: len(values)]).hex(" ")]) != expected:
            raise ValueError(f"the block {values} has scale and data {found}, not {expected}")


def kernels_against_torch(device: torch.device) -> None:
    cases = [(torch.float32, _RECIPE), (torch.bfloat16, Recipe(tuple(BLOCKS), torch.float8_e5m2, "floor"))]
    for weight, (dtype, recipe) in zip(_weights(), cases, strict=False):
        ours, theirs = quantize(weight.to(dtype).to(device), recipe), quantize(weight.to(dtype), recipe)
        if difference := differs(ours, theirs):
            raise ValueError(f"the {difference} of a {dtype} weight differ from the torch path's")
        if not torch.allclose(ours.dequantize(dtype).cpu(), theirs.dequantize(dtype), 0, 0, equal_nan=True):
            raise ValueError(f"decoding to {dtype} differs from the torch path's")


def cast_cut(device: torch.device, exchange: str, rank: int, size: int) -> list[MXTensor]:
    """The sample weights, cut across all ranks at odd elements, cast and gathered. Collective."""
    shards = []
    for weight in _weights():
        edges = [0, *(weight.numel() * cut // size | 1 for cut in range(1, size)), weight.numel()]
        shards.append(Shard(weight.view(-1)[edges[rank] : edges[rank + 1]].to(device), weight.shape, edges[rank]))
    caster = ShardCaster(shards, _RECIPE, exchange=exchange)
    caster.cast()
    return caster.gather()


def equal_to_uncut(tensors: list[MXTensor]) -> None:
    for tensor, weight in zip(tensors, _weights(), strict=True):
        if difference := differs(tensor, quantize(weight, _RECIPE)):
            raise ValueError(f"the {difference} of a {tuple(weight.shape)} weight differ from the uncut cast's")


def three_steps(device: torch.device) -> None:
    """Cuts a matrix inside a block within this one process, so that a lone rank meets a seam too."""
    weight = _weights()[0]
    (rows, cols), whole = weight.shape, quantize(weight)
    pieces = [(weight.view(-1)[:2049].to(device), 0), (weight.view(-1)[2049:].to(device), 2049)]
    grids = [amax_grids(rows, cols, device=device) for _ in pieces]
    for (piece, offset), (rowwise, colwise) in zip(pieces, grids, strict=True):
        partial_amax(piece, rowwise, colwise, rows, cols, offset)
    scales = [compute_scales(torch.maximum(*pair)) for pair in zip(*grids, strict=True)]
    for piece, offset in pieces:
        outputs = [torch.empty_like(piece, dtype=torch.uint8) for _ in scales]
        partial_cast(piece, outputs[0], outputs[1], scales[0], scales[1], rows, cols, offset)
        for output, (kind, plane) in zip(outputs, whole.planes.items(), strict=True):
            if not torch.equal(output.cpu(), plane.bytes()[0].view(-1)[offset:][: len(piece)]):
                raise ValueError(f"the {kind} data of the shard at {offset} differ from the uncut cast's")


def _layer(device: torch.device) -> nn.Linear:
    """A wrong scale shows only in elements far below their block's largest, so each block gets one large row."""
    torch.manual_seed(0)
    layer = nn.Linear(96, 200, bias=False, device=device)
    with torch.no_grad():
        layer.weight[:: SQUARE_FORMAT.block[0]] *= 2**16
    return layer


def _step_and_read(layer: nn.Linear, optimizer: torch.optim.Optimizer, device: torch.device) -> Tensor:
    layer(torch.ones(1, layer.in_features, device=device)).square().sum().backward()
    optimizer.step()
    seen = []
    layer.register_forward_pre_hook(lambda *_: seen.append(layer.weight.detach().clone()))
    with torch.no_grad():
        layer(torch.ones(1, layer.in_features, device=device))
    return seen[0]


def train_with_fsdp(device: torch.device) -> tuple[Tensor, Tensor]:
    """Collective. The master after one step, and the weight that the next forward pass multiplies."""
    layer = _layer(device)
    fully_shard(layer, mesh=DeviceMesh.from_group(dist.group.WORLD, device.type))  # type: ignore[arg-type]
    enable_fsdp(layer)
    seen = _step_and_read(layer, torch.optim.AdamW(layer.parameters(), lr=0.01), device)
    return layer.state_dict()["weight"].full_tensor(), seen


def train_with_zero(device: torch.device) -> tuple[Tensor, Tensor]:
    """Likewise."""
    layer = _layer(device)
    optimizer = ZeroOptimizer(layer, torch.optim.AdamW, lr=0.01)
    seen = _step_and_read(layer, optimizer, device)
    return optimizer.full_state_dict()["weight"], seen


def saw_the_uncut_cast(master: Tensor, seen: Tensor) -> None:
    if not torch.equal(seen.cpu(), quantize(master.cpu(), SQUARE).dequantize()):
        raise ValueError("the layer's weight is not the uncut cast of its master")
