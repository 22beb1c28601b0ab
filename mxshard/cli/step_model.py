"""The time of an eager step with AdamW, from its layers' costs. Times are in seconds, and sizes in bytes."""

from __future__ import annotations

from argparse import Namespace
from typing import NamedTuple

from mxshard.cli.layer_costs import BF16, FP32, Layer
from mxshard.cli.step_memory import loading_peak, step_peak
from mxshard.compute import costs

_MXFP8 = 33 / 32  # a block of 32 elements has one byte of scale
_MOMENTS, _REMAINDER = 2, 1  # `mx.AdamW`'s bytes for an element; only a BF16 parameter has the second
_HOST_WITH_CHECKPOINTING = 1.5  # an assumed factor


class SetUp(NamedTuple):
    frozen: str | None = None  # None is without mxshard
    gradients: str = "exact"
    has_8_bit_state: bool = False


class Step(NamedTuple):
    """Its expected time; its time if only the GPU, the link or the host bound it; and two peaks of memory."""

    expected: float
    gpu: float
    link: float
    host: float
    memory: float
    loading: float


def estimate(layers: list[Layer], job: Namespace, set_up: SetUp, slowness: float = 1) -> Step:
    """`job` has the program's options, and `slowness` is the host's. One GPU is DDP on one rank."""
    _, bandwidth = costs.GPUS[job.gpu]
    gpu = link = device = 0.0
    for index, layer in enumerate(each for each in layers if each.runs):
        forward, backward = _kernels(layer, job, bandwidth, is_root=index == 0)
        gather, backward_link = _collectives(layer, job, set_up, is_root=index == 0)
        gpu += forward + backward
        link += gather + backward_link
        if index > 1:  # collectives overlap with a neighbour's kernels, except the root's and the first layer's
            device += max(forward, gather) + max(backward, backward_link)
        else:
            device += forward + backward + gather + backward_link
    host = slowness * host_time(layers, job) * (_HOST_WITH_CHECKPOINTING if job.checkpointing else 1)
    master = BF16 if job.sharding == "ddp" else FP32 / job.ranks  # a rank's bytes for a trained element
    state = 2 * master  # torch's two moments
    if set_up.has_8_bit_state:
        state = _MOMENTS + _REMAINDER if job.sharding == "ddp" else _MOMENTS / job.ranks
    moved = 3 * master + 2 * state  # the update reads and writes both, and reads a gradient of a master's size
    update = moved * sum(layer.trained for layer in layers) / bandwidth
    updated = sum(min(BF16 * layer.trained, layer.sent) for layer in layers)
    publish = _ring(updated, job) if job.sharding == "zero" else 0
    peaks = step_peak(layers, job, master, state), loading_peak(layers, job)
    return Step(max(device, host) + update + publish, gpu + update, link + publish, host, *peaks)


def host_time(layers: list[Layer], job: Namespace) -> float:
    hooks = costs.HOST_FOR_A_GROUP if job.sharding == "fsdp2" else 0
    return sum(layer.host + hooks for layer in layers if layer.runs)


def _kernels(layer: Layer, job: Namespace, bandwidth: float, *, is_root: bool) -> tuple[float, float]:
    """Of the two passes, with the work of preparing weights and of packing gradients."""
    if job.sharding == "fsdp2":  # the gathered bytes are written and read, and the casts are written again
        preparing = (2 * layer.sent + layer.cast) / bandwidth
    else:
        preparing = costs.SHIFT / 2 * layer.cast / bandwidth  # half in each pass
    packed = BF16 + 2 * FP32  # a gradient is read, written to an FP32 buffer, and read from there
    if job.sharding == "ddp":
        packed = 2 * BF16 if job.ranks > 1 else 0  # it is copied to a bucket
    backward = layer.backward + layer.trained * packed / bandwidth
    if not is_root:  # whose weights are still at hand, and which is never recomputed
        backward += preparing + layer.forward if job.checkpointing else preparing
    return layer.forward + preparing, backward


def _collectives(layer: Layer, job: Namespace, set_up: SetUp, *, is_root: bool) -> tuple[float, float]:
    """Of the two passes: a gather; then a reduction and, except for the root, a second gather."""
    gather = _ring(layer.sent, job) if job.sharding == "fsdp2" else 0
    in_mxfp8 = min(layer.cast, layer.trained) if set_up.gradients == "mxfp8" else 0
    reduced = FP32 * (layer.trained - in_mxfp8) + _MXFP8 * in_mxfp8  # DDP's all-reduce of BF16 sends as much
    reduction = _ring(reduced, job, hops=2 if in_mxfp8 else 1)
    return gather, reduction if is_root else reduction + gather


def _ring(size: float, job: Namespace, hops: int = 1) -> float:
    """A gather or a reduce-scatter. Two hops are one within each node, and one between nodes."""
    in_a_node = min(job.ranks, job.ranks_per_node)
    if hops == 2:
        rings = [(in_a_node, job.node_link), (job.ranks // in_a_node, job.network)]
    else:
        rings = [(job.ranks, job.node_link if in_a_node == job.ranks else min(job.node_link, job.network))]
    latency = 1e-6 * job.latency  # the options are in microseconds, and in GB/s
    return sum((peers - 1) * (1e-9 * size / peers / rate + latency) for peers, rate in rings if size)
