"""The time and the peak memory of an eager FSDP2 step with AdamW, from its layers' costs. Times are in seconds."""

from __future__ import annotations

from typing import NamedTuple

from mxshard.cli.layer_costs import Layer
from mxshard.compute.costs import MEMORY
from mxshard.formats.format import ROW_BLOCK, ROW_FORMAT, SQUARE_FORMAT
from mxshard.formats.recipe import NVFP4

_MXFP8_BYTES, _MXFP8_GRADIENT_BYTES = (
    each.nbytes((ROW_BLOCK, ROW_BLOCK)) / ROW_BLOCK**2 for each in (SQUARE_FORMAT, ROW_FORMAT)
)
_NVFP4_BYTES = NVFP4.format.nbytes((1024, 1024)) / 1024**2
_FROZEN_BYTES = {"masters": 2, "mxfp8": _MXFP8_BYTES, "nvfp4": _NVFP4_BYTES}
# Fitted to the Qwen3 rows of docs/results/whole-models-fitted.json: fused AdamW's time for a master, in bytes, and the
# host's for both passes of an operator. mxshard shortens that, and each FP8 node adds the time of some operators.
_OPTIMIZER_BYTES, _HOST_FOR_A_CALL, _HOST_WITH_MXSHARD, _CALLS_FOR_A_NODE = 41, 72e-6, 0.88, 3.1
_CALLS_FOR_A_FUSED_LAYER = 78  # with FSDP2's hooks; fitted to the ratio of Qwen3's host-bound steps to BF16's
_HOST_WITH_GRADIENTS, _HOST_WITH_CHECKPOINTING = 1.05, 1.5  # assumed
_WORKSPACES = 64 * 2**20  # cuBLAS's


class Workload(NamedTuple):
    ranks: int = 8
    ranks_per_node: int = 8
    node_link: float = 370e9  # bytes a second that one GPU sends within its node
    network: float = 360e9  # bytes a second that one node sends to the others
    latency: float = 3e-6  # for each peer in a collective
    host: float | None = None  # for both passes of one layer, in BF16; by default, from its operators
    checkpointing: bool = False


class Options(NamedTuple):
    """`enable_fsdp`'s keywords, whether it is called, and the bytes of FSDP2's `reduce_dtype`."""

    compute: str = "decoded"
    gradients: str = "exact"
    frozen: str = "masters"
    is_on: bool = True
    reduce_bytes: int = 4


class Step(NamedTuple):
    """What the step would take if only one thing bound it, and what it is expected to take.

    Attributes:
        memory: A rank's peak during a step, in bytes.
        loading: Its peak before the first step.
    """

    gpu: float
    link: float
    host: float
    expected: float
    memory: float
    loading: float

    @property
    def peak(self) -> float:
        return max(self.memory, self.loading)

    @property
    def bound(self) -> str:
        return max((self.gpu, "GPU"), (self.link, "link"), (self.host, "host"))[1]


def estimate(layers: list[Layer], workload: Workload, options: Options) -> Step:
    """A layer's collectives overlap with its neighbour's kernels. The root's, and the first and last, do not.

    `layers` are those of `options.compute`, with the root first.
    """
    root, *blocks = (layer for layer in layers if layer.calls)
    forward, backward, gather, reduce = _times(root, workload, options, is_root=True)
    gpu, link = forward + backward, gather + reduce
    device = gpu + link
    for index, layer in enumerate(blocks):
        forward, backward, gather, reduce = _times(layer, workload, options, is_root=False)
        gpu, link = gpu + forward + backward, link + 2 * gather + reduce
        overlapped = max(forward, gather) + max(backward, gather + reduce)
        device += overlapped if index else forward + backward + 2 * gather + reduce
    calls = sum(layer.calls for layer in (root, *blocks))
    host = len(blocks) * workload.host if workload.host is not None else calls * _HOST_FOR_A_CALL
    host *= sum(map(_calls_with_mxshard, layers)) / calls if options.is_on else 1
    host *= _HOST_WITH_GRADIENTS if options.gradients == "mxfp8" else 1
    host *= _HOST_WITH_CHECKPOINTING if workload.checkpointing else 1
    # The host launches the optimizer last, and waits for it in the next forward pass.
    optimizer = _OPTIMIZER_BYTES * sum(layer.trained for layer in layers) / workload.ranks / MEMORY
    expected = max(device, host) + optimizer
    return Step(gpu + optimizer, link, host, expected, _peak(layers, workload, options), _loading(layers, workload))


def _calls_with_mxshard(layer: Layer) -> float:
    """How many of BF16's operators take the host as long."""
    eager = _HOST_WITH_MXSHARD * (layer.calls - layer.fused_calls)
    return eager + _CALLS_FOR_A_NODE * layer.nodes + _CALLS_FOR_A_FUSED_LAYER * layer.fused


def _shard_bytes(layer: Layer, options: Options) -> float:
    """Of all ranks together. Masters are FP32, and a frozen base is BF16."""
    return 4 * layer.trained + 2 * layer.frozen + (_FROZEN_BYTES[options.frozen] - 2) * layer.frozen_cast


def _gathered_bytes(layer: Layer, options: Options) -> float:
    frozen = min(_FROZEN_BYTES[options.frozen], _MXFP8_BYTES)
    saved = (2 - _MXFP8_BYTES) * layer.trained_cast + (2 - frozen) * layer.frozen_cast
    return 2 * layer.elements - saved * options.is_on


def _times(layer: Layer, workload: Workload, options: Options, is_root: bool) -> tuple[float, float, float, float]:
    """The kernels of the forward and of the backward pass, one gather, and the reduction."""
    gathered, as_mxfp8 = _gathered_bytes(layer, options), layer.trained_cast * (options.gradients == "mxfp8")
    copied_in = (_shard_bytes(layer, options) + gathered) / workload.ranks
    unshard = (copied_in + gathered + 2 * layer.elements + layer.in_fp8) / MEMORY
    packed = (2 + options.reduce_bytes) * layer.trained / (1 if options.is_on else 0.6)  # FSDP2's copy is slower
    reduced = (options.reduce_bytes + 4 / workload.ranks) * layer.trained
    backward = layer.backward + (packed + reduced + 6 * as_mxfp8) / MEMORY
    if not is_root:
        backward += unshard + layer.forward * workload.checkpointing
    exact = (layer.trained - as_mxfp8) * options.reduce_bytes
    reduce = _hops(as_mxfp8 * _MXFP8_GRADIENT_BYTES + exact, workload) if as_mxfp8 else _ring(exact, workload)
    return layer.forward + unshard, backward, _ring(gathered, workload), reduce


def _peak(layers: list[Layer], workload: Workload, options: Options) -> float:
    """Follows the backward pass, in which the shards of gradients come as the activations go."""
    (root, *blocks), ranks = layers, workload.ranks
    blocks = [layer for layer in blocks if layer.calls]
    kept = [layer.input if workload.checkpointing else layer.kept for layer in blocks]
    # On one rank, FSDP2 unshards with no buffer between.
    buffers = [_gathered_bytes(layer, options) * (ranks > 1 or options.is_on) for layer in blocks]
    held = _WORKSPACES + sum(_shard_bytes(layer, options) + 8 * layer.trained for layer in layers) / ranks
    held += 2 * root.elements + sum(kept)
    peaks, reducing = [held + root.kept + root.working + sum(buffers[-1:])], 0
    held += root.trained  # of the root's BF16 gradients, about half come first
    for index, layer in reversed(list(enumerate(blocks))):
        prefetched = buffers[index - 1] if index else 0
        unsharded = 2 * layer.elements + layer.in_fp8
        in_backward = max(layer.kept + layer.working + layer.trained, 2 * layer.trained, buffers[index])
        held -= kept[index]
        peaks.append(held + prefetched + reducing + unsharded + in_backward)
        reducing = options.reduce_bytes * layer.trained
        peaks.append(held + prefetched + reducing + max(2, 4 / ranks) * layer.trained)
        held += 4 * layer.trained / ranks
    held -= 2 * root.elements + root.trained
    return max(*peaks, held + (options.reduce_bytes + max(2, 4 / ranks)) * root.trained)


def _loading(layers: list[Layer], workload: Workload) -> float:
    """A frozen base is cast only once all of it is sharded in BF16. FSDP2 holds a group whole while it shards it."""
    sizes = [_shard_bytes(layer, Options()) for layer in layers]
    return sum(sizes) / workload.ranks + max(sizes)


def _ring(size: float, workload: Workload) -> float:
    rate = (
        workload.node_link if workload.ranks <= workload.ranks_per_node else min(workload.node_link, workload.network)
    )
    return (workload.ranks - 1) * (size / workload.ranks / rate + workload.latency) if size else 0


def _hops(size: float, workload: Workload) -> float:
    together = min(workload.ranks, workload.ranks_per_node)
    hops = (together, workload.node_link), (workload.ranks // together, workload.network)
    return sum((peers - 1) * (size / peers / rate + workload.latency) for peers, rate in hops)
