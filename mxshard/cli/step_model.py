"""A model of an eager FSDP2 step of a dense Llama-like model on H100s. Times are in seconds."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from mxshard.compute.choice import SHORTEST_SIDE
from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT

# An H100's rates, in operations or bytes a second, fitted to the steps in docs/results.
_BF16_GEMM, _FP8_GEMM, _ATTENTION, _MEMORY = 670e12, 1250e12, 380e12, 2.8e12
# Bytes that eager elementwise kernels move in a step, for each element of these activations.
_PER_RESIDUAL, _PER_HIDDEN, _PER_LOGIT = 120, 32, 30
_PER_FP8_OPERAND, _PER_FUSED_HIDDEN = 5, 19  # cast and then transposed; and the same inside a fused MLP
_OPTIMIZER_BYTES = 30  # of fused AdamW, for each master
# The host's time for a layer, against BF16's.
_HOST_WITH_FP8, _HOST_WITH_GRADIENTS = 0.17, 0.05
_MXFP8_GRADIENT_BYTES = ROW_FORMAT.nbytes((1, ROW_BLOCK)) / ROW_BLOCK


class Shape(NamedTuple):
    layers: int
    dim: int
    hidden: int
    query: int  # the width of all query heads
    key: int  # the width of all key heads
    vocab: int
    is_tied: bool = False

    def matrices(self) -> list[tuple[int, int]]:
        """A layer's weights, as (inputs, outputs)."""
        attention = [(self.dim, self.query), (self.dim, self.key), (self.dim, self.key), (self.query, self.dim)]
        return [*attention, (self.dim, self.hidden), (self.dim, self.hidden), (self.hidden, self.dim)]

    def fp8_matrices(self) -> list[bool]:
        """Which of them `compute="fp8"` multiplies in FP8."""
        return [min(sides) >= SHORTEST_SIDE for sides in self.matrices()]

    @property
    def in_layer(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.matrices())

    @property
    def in_root(self) -> int:
        return self.vocab * self.dim * (1 if self.is_tied else 2)


class Workload(NamedTuple):
    tokens: int  # of one rank in a step
    sequence: int
    ranks: int
    ranks_per_node: int
    node_link: float  # bytes a second that one GPU sends within its node
    network: float  # bytes a second that one node sends to the others
    latency: float  # for each peer in a collective
    host: float  # for both passes of one layer, in BF16


class Options(NamedTuple):
    weights: bool = False
    gradients: bool = False
    fp8: bool = False
    reduce_bytes: int = 4


SET_UPS = {
    "BF16, FP32 reduction": Options(),
    "BF16, BF16 reduction": Options(reduce_bytes=2),
    "enable_fsdp(model)": Options(True),
    'gradients="mxfp8"': Options(True, gradients=True),
    'compute="fp8"': Options(True, fp8=True),
    "both": Options(True, True, True),
}


class Step(NamedTuple):
    """What the step would take if only one thing bound it, and what it is expected to take."""

    gpu: float
    link: float
    host: float
    expected: float

    @property
    def bound(self) -> str:
        return max((self.gpu, "GPU"), (self.link, "link"), (self.host, "host"))[1]


def estimate(shape: Shape, workload: Workload, options: Options) -> Step:
    """A layer's collectives overlap with its neighbour's kernels. The root's, and the first and last, do not."""
    kernels = _layer_kernels(shape, workload, options)
    forward, backward = kernels / 3, kernels * 2 / 3
    gather = _ring(shape.in_layer if options.weights else 2 * shape.in_layer, workload)
    if options.gradients:
        reduce = _hops(shape.in_layer * _MXFP8_GRADIENT_BYTES, workload)
    else:
        reduce = _ring(shape.in_layer * options.reduce_bytes, workload)
    root_link = _ring(shape.in_root * 2, workload) + _ring(shape.in_root * options.reduce_bytes, workload)
    logits = workload.tokens * shape.vocab
    masters = (shape.layers * shape.in_layer + shape.in_root) / workload.ranks
    rest = 6 * logits * shape.dim / _BF16_GEMM + (_PER_LOGIT * logits + _OPTIMIZER_BYTES * masters) / _MEMORY
    overlapped = (shape.layers - 1) * (max(forward, gather) + max(backward, gather + reduce))
    device = overlapped + kernels + 2 * gather + reduce + root_link + rest
    fp8_share = statistics.fmean(shape.fp8_matrices()) if options.fp8 else 0
    host = shape.layers * workload.host * (1 + _HOST_WITH_FP8 * fp8_share + _HOST_WITH_GRADIENTS * options.gradients)
    link = shape.layers * (2 * gather + reduce) + root_link
    return Step(shape.layers * kernels + rest, link, host, max(device, host))


def _layer_kernels(shape: Shape, workload: Workload, options: Options) -> float:
    time = 7 * workload.tokens * workload.sequence * shape.query / _ATTENTION
    is_fused = options.fp8 and shape.fp8_matrices()[-1]
    per_hidden = _PER_FUSED_HIDDEN if is_fused else _PER_HIDDEN
    moved: float = workload.tokens * (_PER_RESIDUAL * shape.dim + per_hidden * shape.hidden)
    moved += shape.in_layer * ((4 if options.weights else 8) + 2 + options.reduce_bytes + 6 * options.gradients)
    for index, ((inputs, outputs), fits) in enumerate(zip(shape.matrices(), shape.fp8_matrices(), strict=True)):
        is_fp8 = options.fp8 and fits
        time += 6 * workload.tokens * inputs * outputs / (_FP8_GEMM if is_fp8 else _BF16_GEMM)
        if is_fp8:
            # Attention's four layers cast both their sides. The MLP's three cast its input and its output.
            moved += _PER_FP8_OPERAND * workload.tokens * (inputs + outputs if index < 4 else 2 * shape.dim / 3)
            moved += 2 * inputs * outputs  # two shifts, less the decoding that they replace
    return time + moved / _MEMORY


def _ring(size: float, workload: Workload) -> float:
    rate = (
        workload.node_link if workload.ranks <= workload.ranks_per_node else min(workload.node_link, workload.network)
    )
    return (workload.ranks - 1) * (size / workload.ranks / rate + workload.latency)


def _hops(size: float, workload: Workload) -> float:
    together = min(workload.ranks, workload.ranks_per_node)
    hops = (together, workload.node_link), (workload.ranks // together, workload.network)
    return sum((peers - 1) * (size / peers / rate + workload.latency) for peers, rate in hops)
