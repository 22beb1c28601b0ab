"""The time and the peak memory of an eager step with AdamW, from its layers' costs. Times are in seconds."""

from __future__ import annotations

from argparse import Namespace
from typing import NamedTuple

from mxshard.cli.layer_costs import Layer
from mxshard.compute import costs

_WORKSPACES = 64 * 2**20  # cuBLAS's


class SetUp(NamedTuple):
    frozen: str | None = None  # None is without mxshard
    gradients: str = "exact"
    has_8_bit_state: bool = False


class Step(NamedTuple):
    """What it is expected to take, and what it would if only one thing bound it; and two peaks, in bytes."""

    expected: float
    gpu: float
    link: float
    host: float
    memory: float
    loading: float


def estimate(layers: list[Layer], job: Namespace, set_up: SetUp, slowness: float = 1) -> Step:
    """`job` has the program's options, and `slowness` is the host's. One GPU is DDP on one rank."""
    bandwidth, is_fsdp, is_ddp = costs.GPUS[job.gpu][1], job.sharding == "fsdp2", job.sharding == "ddp"
    # A rank's bytes for a trained element. Sharded masters are FP32. Others are BF16, and so are torch's moments.
    master = 2 if is_ddp else 4 / job.ranks
    state = (3 if is_ddp else 2 / job.ranks) if set_up.has_8_bit_state else 2 * master
    gpu = link = device = 0.0
    for index, layer in enumerate(each for each in layers if each.host):
        reading = (2 * layer.sent + layer.cast if is_fsdp else costs.SHIFT / 2 * layer.cast) / bandwidth
        packing = layer.trained * (4 * (job.ranks > 1) if is_ddp else 10) / bandwidth  # gradients, into buffers
        forward, gather = layer.forward + reading, _ring(layer.sent, job) * is_fsdp
        backward = layer.backward + packing + (reading + layer.forward * job.checkpointing) * (index > 0)
        in_mxfp8 = min(layer.cast, layer.trained) * (set_up.gradients == "mxfp8")
        reduced = 4 * (layer.trained - in_mxfp8) + 33 / 32 * in_mxfp8  # DDP's all-reduce of BF16 sends as much
        behind = _ring(reduced, job, hops=2 if in_mxfp8 else 1) + gather * (index > 0)
        gpu += forward + backward
        link += gather + behind
        # Collectives overlap with a neighbour's kernels, but for the root's and the first layer's.
        device += max(forward, gather) + max(backward, behind) if index > 1 else forward + backward + gather + behind
    host = slowness * host_time(layers, job) * (1.5 if job.checkpointing else 1)  # assumed
    update = (3 * master + 2 * state) * sum(layer.trained for layer in layers) / bandwidth
    publish = _ring(sum(min(2 * layer.trained, layer.sent) for layer in layers), job) * (job.sharding == "zero")
    expected = max(device, host) + update + publish
    return Step(expected, gpu + update, link + publish, host, *_peaks(layers, job, master, state))


def host_time(layers: list[Layer], job: Namespace) -> float:
    return sum(layer.host + costs.HOST_FOR_A_GROUP * (job.sharding == "fsdp2") for layer in layers if layer.host)


def _peaks(layers: list[Layer], job: Namespace, master: float, state: float) -> tuple[float, float]:
    """Of a step, by following the backward pass, in which gradients come as activations go. And of loading."""
    is_ddp, is_fsdp, is_zero = (job.sharding == each for each in ("ddp", "fsdp2", "zero"))
    root, *blocks = (layer for layer in layers if layer.host)
    stored = [2 * each.with_masters + 2 * each.trained * (not is_ddp) + each.loaded * (not is_zero) for each in layers]
    weights = sum(stored) / (1 if is_ddp else job.ranks) + sum(layer.whole for layer in layers) * is_zero
    # FSDP2 moves a group to the GPU whole. Otherwise `from_pretrained` loads there, with a layer in BF16 at most.
    loading = weights + max(stored if is_fsdp else [2 * layer.cast * bool(layer.loaded) for layer in layers])
    lasting = master * (is_zero or (is_ddp and job.ranks > 1))  # ZeRO's shares of the gradients, or DDP's buckets
    gradient, reduced = master * (not is_zero), 4 * (not is_ddp)
    at_rest = _WORKSPACES + weights + (state + lasting) * sum(layer.trained for layer in layers)
    needed = [layer.kept + layer.copies * is_ddp for layer in blocks]
    kept = [layer.input for layer in blocks] if job.checkpointing else needed
    prefetched = [0, *(layer.sent * (is_fsdp and job.ranks > 1) for layer in blocks)]
    held = at_rest + root.whole * is_fsdp + sum(kept)
    peaks = [held + root.kept + root.working + prefetched[-1]]
    held += root.first_gradient * (not is_zero)
    reducing = 0
    for index, layer in reversed(list(enumerate(blocks))):
        held -= kept[index]
        gathered = prefetched[index] + max(layer.whole, 2 * layer.cast) * is_fsdp
        peaks.append(held + gathered + reducing + layer.trained + max(needed[index] + layer.working, layer.trained))
        held += gradient * layer.trained
        reducing = reduced * layer.trained
    at_the_end = gradient * sum(layer.trained for layer in blocks) + (reduced + max(2, gradient)) * root.trained
    published = 2 * sum(min(layer.cast, layer.trained) for layer in layers) * is_zero
    return max(*peaks, at_rest + at_the_end, at_rest + published), loading


def _ring(size: float, job: Namespace, hops: int = 1) -> float:
    """A gather or a reduce-scatter. Two hops are one within each node, and one between nodes."""
    together = min(job.ranks, job.ranks_per_node)
    one = [(job.ranks, job.node_link if together == job.ranks else min(job.node_link, job.network))]
    rings = one if hops == 1 else [(together, job.node_link), (job.ranks // together, job.network)]
    return sum((peers - 1) * (1e-9 * size / peers / rate + 1e-6 * job.latency) for peers, rate in rings if size)
