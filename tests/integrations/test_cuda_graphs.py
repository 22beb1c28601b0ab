"""Whole training steps in a CUDA graph."""

import contextlib
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
import triton
from decoders import causal_model
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxshard as mx
from mxshard.compute import choice
from mxshard.fsdp import passes
from mxshard.runtime import dispatch
from mxshard.weights.starts import preparing

STEPS = 4


def trained(model_type, is_sharded, eager_steps):
    """The losses, and this rank's masters. The steps after the eager ones are replayed."""
    model = causal_model(model_type, dtype=torch.float32 if is_sharded else torch.bfloat16).cuda()
    model.config.use_cache = False
    model.set_attn_implementation("eager")  # whose backward pass repeats
    if is_sharded:
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    compute = "auto" if model_type == "qwen3" else "fp8"
    handle = mx.enable(model, compute=compute, gradients="mxfp8" if is_sharded else "exact")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
    batches = torch.randint(3, 300, (STEPS, 2, 16), generator=torch.Generator().manual_seed(dist.get_rank())).cuda()
    ids, losses, graph = torch.empty_like(batches[0]), [], torch.cuda.CUDAGraph()
    mask = torch.full((16, 16), -1e9, dtype=torch.bfloat16, device="cuda").triu(1).expand(2, 1, 16, 16)

    def step():
        loss = model(ids, attention_mask=mask, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for number, batch in enumerate(batches):
        ids.copy_(batch)
        if number < eager_steps:
            loss = step()
        else:
            if number == eager_steps:
                with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                    loss = step()
            graph.replay()
        losses.append(loss.clone())
    torch.cuda.synchronize()
    report = handle.report()
    assert report.fp8 and all(path.startswith("fused") for path in report.layers.values())
    assert report.exchange_bytes or not is_sharded  # there are seams
    return [*losses, *(param.to_local() if is_sharded else param for param in model.parameters())]


def eager_and_replayed(model_type, is_sharded):
    choice.SHORTEST_SIDE = 128
    choice.fewest_tokens = lambda *_, **__: 1
    with torch.cuda.stream(torch.cuda.Stream()):
        expected, found = (trained(model_type, is_sharded, eager_steps) for eager_steps in (STEPS, 1))
        for ours, theirs in zip(found, expected, strict=True):
            oracle.assert_same_bits(ours.detach(), theirs.detach())


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("world", [1, 3])
def test_replays_equal_eager_steps(world, model_type):
    run_ranks(world, eager_and_replayed, model_type, world > 1, backend="nccl", timeout=120)


@contextlib.contextmanager
def as_if_captured():
    """On the CPU, the assertions that a graph would hold run at once."""
    with (
        mock.patch.object(preparing, "is_capturing", lambda: True),
        mock.patch.object(passes, "is_capturing", lambda: True),
    ):
        yield


def checks_in_a_graph(is_sharded):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.Sequential(nn.Linear(64, 96, bias=False), nn.Linear(96, 64, bias=False))
    nn.init.ones_(model[1].weight)  # which always looks loaded
    mx.enable(fully_shard(model, mesh=mesh) if is_sharded else model, compute="decoded")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step():
        model(torch.ones(1, 64)).sum().backward()
        optimizer.step()

    def load(dtype):
        torch.manual_seed(1)
        weight = next(model.parameters()).detach()
        local = weight.to_local() if is_sharded else weight
        local.copy_(torch.randn(local.shape).to(dtype))

    load(torch.bfloat16)
    step()
    with as_if_captured():
        step()
        load(torch.float32)
        step()
        load(torch.bfloat16)
        with pytest.raises(RuntimeError, match="run an eager step before replaying"):
            step()

    model = nn.Sequential(nn.Linear(64, 64, bias=False))
    mx.enable(fully_shard(model, mesh=mesh) if is_sharded else model, compute="decoded")
    with as_if_captured(), pytest.raises(RuntimeError, match="run an eager step before capturing"):
        step()


@pytest.mark.parametrize("world", [1, 2])
def test_what_a_graph_cannot_prepare_is_refused(world):
    run_ranks(world, checks_in_a_graph, world > 1)


def second_step_on_kernels_that_do_not_run():
    """The root's product comes after another group's gather, so it never takes the copy that was left ready for it."""
    choice.SHORTEST_SIDE, variants = 128, set()
    dispatch.TRITON_DEVICES.add("cpu")
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(2)))
    for module in model[0], model:
        fully_shard(module, mesh=init_device_mesh("cpu", (3,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert len(mx.enable(model, compute="fp8", gradients="mxfp8").report().fp8) == 2

    def note(kernel, _):
        return lambda *args, **options: variants.add((kernel.__name__, *map(type, args), *options.values()))

    with mock.patch.object(triton.KernelInterface, "__getitem__", note):
        model(torch.ones(16, 128)).sum().backward()
        first = set(variants)
        with as_if_captured(), mock.patch.object(torch, "from_numpy", side_effect=AssertionError("it uploads a table")):
            model(torch.ones(16, 128)).sum().backward()
    assert variants == first and any(name == "unpack_kernel" for name, *_ in first)


def test_a_second_step_compiles_and_uploads_nothing():
    run_ranks(3, second_step_on_kernels_that_do_not_run)
