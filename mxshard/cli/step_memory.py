"""The peak memory of one rank, in bytes: in a step with AdamW, and while the model loads."""

from __future__ import annotations

from argparse import Namespace

from mxshard.cli.layer_costs import BF16, FP32, Layer

_CUBLAS_WORKSPACES = 64 * 2**20


def loading_peak(layers: list[Layer], job: Namespace) -> float:
    if job.sharding == "fsdp2":  # it moves a group to the GPU whole
        passing = max(_stored(layer, job) for layer in layers)
    else:  # `from_pretrained` loads there, with a layer in BF16 at most
        passing = max((BF16 * layer.cast for layer in layers if layer.loaded), default=0)
    return _weights(layers, job) + passing


def step_peak(layers: list[Layer], job: Namespace, master: float, state: float) -> float:
    """`master` and `state` are a rank's bytes for a trained element."""
    is_zero = job.sharding == "zero"
    has_buckets = is_zero or (job.sharding == "ddp" and job.ranks > 1)  # which hold gradients between steps too
    bucket = master if has_buckets else 0
    gradient = 0 if is_zero else master
    at_rest = _CUBLAS_WORKSPACES + _weights(layers, job) + (state + bucket) * sum(layer.trained for layer in layers)
    peak = _backward_peak(layers, job, at_rest, gradient)
    if is_zero:  # its step gathers the new casts
        return max(peak, at_rest + BF16 * sum(min(layer.cast, layer.trained) for layer in layers))
    return peak


def _stored(layer: Layer, job: Namespace) -> int:
    """The bytes of a layer's weights that sharding divides among the ranks."""
    masters = BF16 * layer.with_masters
    if job.sharding != "ddp":
        masters += (FP32 - BF16) * layer.trained
    return masters if job.sharding == "zero" else masters + layer.loaded


def _weights(layers: list[Layer], job: Namespace) -> float:
    stored = sum(_stored(layer, job) for layer in layers)
    if job.sharding == "zero":
        return stored / job.ranks + sum(layer.whole for layer in layers)
    return stored / job.ranks if job.sharding == "fsdp2" else stored


def _backward_peak(layers: list[Layer], job: Namespace, at_rest: float, gradient: float) -> float:
    """Follows the pass, in which activations go and gradients come, at `gradient` bytes for an element."""
    is_ddp = job.sharding == "ddp"
    is_fsdp = job.sharding == "fsdp2"
    root, *blocks = (layer for layer in layers if layer.runs)
    reduced = 0 if is_ddp else FP32  # for an element of a reduce-scatter's input
    needed = [layer.kept + layer.copies if is_ddp else layer.kept for layer in blocks]
    kept = [layer.input for layer in blocks] if job.checkpointing else needed
    prefetched = [0, *(layer.sent if is_fsdp and job.ranks > 1 else 0 for layer in blocks)]  # the block before each
    held = at_rest + (root.whole if is_fsdp else 0) + sum(kept)
    peak = held + root.kept + root.working + prefetched[-1]
    if job.sharding != "zero":
        held += root.first_gradient
    reducing = 0
    for index, layer in reversed(list(enumerate(blocks))):
        held -= kept[index]
        gathered = prefetched[index] + max(layer.whole, BF16 * layer.cast) if is_fsdp else 0
        half = BF16 * layer.trained // 2  # of its gradients: one comes beside the activations, and one after them
        peak = max(peak, held + gathered + reducing + half + max(needed[index] + layer.working, half))
        held += gradient * layer.trained
        reducing = reduced * layer.trained
    roots_gradients = (reduced + max(BF16, gradient)) * root.trained
    return max(peak, at_rest + (gradient * sum(layer.trained for layer in blocks) + roots_gradients))
