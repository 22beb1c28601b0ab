"""What trainers do to a model and its gradients either works, or is refused with the cause."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from zero_support import assert_masters_match, batch, layers, run_all

import mxshard as mx


def build(model=None, recipe=None, **options):
    model = layers() if model is None else model
    return model, mx.ZeroOptimizer(model, torch.optim.SGD, recipe, lr=1.0, **options)


def backward(model, rank=None):
    x = batch(dist.get_rank() if rank is None else rank).to(model[0].weight.dtype)
    model(x).float().square().sum().backward()


def averaged_gradients(twin):
    """In FP32, of a model in any dtype."""
    sums = [0] * len(list(twin.parameters()))
    for rank in range(dist.get_world_size()):
        twin.zero_grad()
        backward(twin, rank)
        sums = [total + param.grad.float() for total, param in zip(sums, twin.parameters(), strict=True)]
    return [total / dist.get_world_size() for total in sums]


def torch_clips_by_the_global_norm():
    for dtype, order in [(torch.bfloat16, 2), (torch.bfloat16, math.inf), (torch.float32, 1), (torch.float32, 0.5)]:
        model, optimizer = build(recipe=mx.SQUARE, param_dtype=dtype, bucket_size=5000)
        gradients, before = averaged_gradients(copy.deepcopy(model)), optimizer.full_state_dict()
        expected = nn.utils.get_total_norm(gradients, order)
        backward(model)
        if dist.get_rank() == 0:  # logging on one rank
            torch.testing.assert_close(model[0].weight.grad.data.norm(3), gradients[0].norm(3), rtol=1e-4, atol=0)
        found = nn.utils.clip_grad_norm_(model.parameters(), float(expected) / 4, order)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
        optimizer.step()
        for (name, master), gradient in zip(optimizer.full_state_dict().items(), gradients, strict=True):
            torch.testing.assert_close(before[name] - master, gradient.cpu() / 4, rtol=1e-3, atol=1e-5)
        optimizer.remove()


def a_generator_and_a_discriminator():
    pairs = [[layers(2, seed) for seed in range(2)] for _ in range(2)]
    ours = [mx.ZeroOptimizer(model, torch.optim.SGD, None, lr=0.1) for model in pairs[0]]
    plain = [torch.optim.SGD(model.parameters(), lr=0.1) for model in pairs[1]]
    inputs = batch(dist.get_rank()), torch.cat([batch(rank) for rank in range(dist.get_world_size())])
    for (generator, discriminator), optimizers, x in zip(pairs, (ours, plain), inputs, strict=True):
        for _ in range(3):
            discriminator.zero_grad()
            discriminator(x).square().mean().backward()
            (-discriminator(generator(x).detach()).mean()).backward()
            optimizers[1].step()
            generator.zero_grad()
            discriminator(generator(x)).square().mean().backward()
            optimizers[0].step()
    for optimizer, twin in zip(ours, pairs[1], strict=True):
        assert_masters_match(optimizer, twin)
        optimizer.remove()


def gradients_are_cleared_in_part_or_assigned():
    model, optimizer = build()
    twin = copy.deepcopy(model)
    for param, gradient in zip(twin.parameters(), averaged_gradients(copy.deepcopy(model)), strict=True):
        param.grad = gradient
    backward(model)
    for each in (model, twin):
        each[1].weight.grad.div_(4)
        each[0].zero_grad()
        each[2].bias.grad = torch.ones_like(each[2].bias)
    optimizer.step()
    torch.optim.SGD(twin.parameters(), lr=1.0).step()
    assert_masters_match(optimizer, twin)
    optimizer.remove()


def muon_steps_what_was_left_out():
    model, twin = layers(), layers()
    _, optimizer = build(model, mx.SQUARE, params=model[1:].parameters(), exclude=["2"])
    assert set(optimizer.report().cast) == {"1.weight"} and optimizer.report().skipped["2.weight"] == "excluded"
    assert torch.equal(model[0].weight, twin[0].weight)
    twin.load_state_dict(dict(model.named_parameters()))
    twin[0].weight.grad = averaged_gradients(copy.deepcopy(twin))[0]
    backward(model)
    for each in (model, twin):
        torch.optim.Muon([each[0].weight]).step()
    optimizer.step()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
    torch.testing.assert_close(model[0].weight, twin[0].weight, rtol=0, atol=1e-4)
    assert torch.equal(optimizer.full_state_dict()["0.weight"], model[0].weight.cpu())
    optimizer.remove()


@pytest.mark.parametrize("backend", BACKENDS)
def test_torchs_idioms_work(backend):
    bodies = (
        torch_clips_by_the_global_norm,
        a_generator_and_a_discriminator,
        gradients_are_cleared_in_part_or_assigned,
        muon_steps_what_was_left_out,
    )
    run_ranks(2, run_all, *bodies, backend=backend, timeout=90)


def fail(_):
    raise MemoryError("in the backward pass")


def what_cannot_be_right_is_refused_and_leaves_no_trace():
    rank, scaler = dist.get_rank(), torch.amp.GradScaler(rank_device().type)

    def failed_pass():
        (hidden := model[0](batch(rank))).register_hook(fail)
        with pytest.raises(MemoryError):
            model[1:](hidden).sum().backward()

    def unsynchronized_clip():
        with optimizer.no_sync():
            backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def scaled_step():
        scaler.scale(model(batch(rank)).sum()).backward()
        scaler.step(optimizer)

    model, optimizer = build(bucket_size=4000)
    twin = copy.deepcopy(model)
    for misuse, message in [
        (lambda: model[0].weight.grad.sum(), "elements of the gradient of 0.weight"),
        (lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0, 0), "norm_type must be positive"),
        (lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0 + rank), "clipped the averaged gradients differ"),
        (lambda: (optimizer.clip_grad_norm_(1.0), rank and model.zero_grad()), "cleared on some ranks only"),
        (lambda: rank and optimizer.clip_grad_norm_(1.0), "make the same calls"),
        (unsynchronized_clip, "inside no_sync"),
        (failed_pass, "a backward pass raised"),
        (scaled_step, "GradScaler"),
        (lambda: (optimizer.zero_grad(), scaler.step(optimizer)), "GradScaler"),
    ]:
        backward(model)
        with pytest.raises(ValueError, match=message):
            misuse()
            optimizer.step()
        optimizer.zero_grad()
    failed_pass()
    model.zero_grad()
    backward(model)
    optimizer.step()
    for param, gradient in zip(twin.parameters(), averaged_gradients(twin), strict=True):
        param.data -= gradient
    assert_masters_match(optimizer, twin)
    with pytest.raises(ValueError, match="read after step"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(optimizer)
    assert model.to("cpu", torch.float16)[0].weight.dtype == torch.float16


def changed_parameters_are_refused_by_name():
    def resize(model):
        model[2].weight.data, model[2].bias.data = model[2].weight.data.repeat(2, 1), model[2].bias.data.repeat(2)

    for change, message in [
        (lambda model: model.load_state_dict(layers(seed=1).state_dict(), assign=True), "0.weight was replaced"),
        (lambda model: model.add_module("2", layers(1)[0]), "2.weight was replaced"),
        (lambda model: model.append(layers(1)[0]), "3.weight was added"),
        (resize, r"2.weight was \(64, 64\) .* is now \(128, 64\)"),
        (lambda model: model.bfloat16(), "0.weight was .*float32.* is now .*bfloat16"),
        (lambda model: setattr(model[1].weight, "data", model[0].weight.data), "in the same memory"),
        (lambda model: setattr(model[1].weight, "data", model[1].weight.data * 2), "1.weight was changed outside"),
    ]:
        model, optimizer = build()
        if dist.get_rank():
            change(model)
        backward(model)
        with pytest.raises(ValueError, match=message):
            optimizer.step()
    model, optimizer = build()
    model[1] = checkpoint_wrapper(model[1])
    backward(model)
    optimizer.step()
    assert not torch.equal(optimizer.full_state_dict()["1.weight"], layers()[1].weight.cpu())


def shared_memory_is_refused():
    for view in (lambda x: x, torch.t, lambda x: x[32:]):
        model = layers()
        model[2].weight.data = view(model[0].weight.data)
        with pytest.raises(ValueError, match=r"0\.weight and 2\.weight are two parameters in the same memory"):
            build(model)
    model[0].weight.data, model[2].weight.data = torch.ones(2, 64, 64, device=rank_device())
    assert build(model)[1].full_state_dict()["2.weight"].eq(1).all()


def wrappers_are_named():
    with pytest.raises(ValueError, match="wrapped in DistributedDataParallel"):
        build(nn.Sequential(nn.parallel.DistributedDataParallel(layers())))
    model, optimizer = build()
    # DeepSpeed's ZeRO gives each group one flat partition in place of its parameters.
    optimizer.param_groups[0]["params"] = [torch.zeros(100, requires_grad=True)]
    with pytest.raises(ValueError, match=r"deepspeed\.initialize"):
        optimizer.step()
    model, optimizer = build()
    wrapped = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(ValueError, match="without DistributedDataParallel"):
        wrapped(batch(0)).sum().backward()


@pytest.mark.parametrize("backend", BACKENDS)
def test_refusals_name_the_cause_on_every_rank(backend):
    bodies = (
        what_cannot_be_right_is_refused_and_leaves_no_trace,
        changed_parameters_are_refused_by_name,
        shared_memory_is_refused,
        wrappers_are_named,
    )
    run_ranks(2, run_all, *bodies, backend=backend, timeout=90)


def test_param_dtype_converts_as_to_does():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64))
    model.empty = nn.Parameter(torch.empty(0, 64))
    model.register_buffer("table", torch.ones(64), persistent=False)
    expected = copy.deepcopy(model).bfloat16()
    model.register_buffer("inv_freq", torch.ones(8), persistent=False)
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, param_dtype=torch.bfloat16)
    for name, tensor in (*expected.named_parameters(), *expected.named_buffers()):
        assert dict([*model.named_parameters(), *model.named_buffers()])[name].dtype == tensor.dtype, name
    assert model.inv_freq.dtype == torch.float32
    model(torch.cat([torch.randn(4, 64).bfloat16() + model.table, model.empty])).square().sum().backward()
    optimizer.step()
    assert model[1].num_batches_tracked == 1 and len(optimizer.state) == 6


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_that_autograd_shares_is_not_accumulated_twice(create_graph):
    model = nn.ParameterList([torch.zeros(4), torch.zeros(4)])
    optimizer, weights = mx.ZeroOptimizer(model, torch.optim.SGD, None, lr=1.0), torch.ones(4)
    for _ in range(2):
        for _ in range(3):
            with optimizer.no_sync():
                (model[0] + model[1]).backward(weights, create_graph=create_graph)
        optimizer.step()
    assert weights.eq(1).all() and all(param.eq(-6).all() for param in model)


def test_a_model_with_stand_ins_can_share_its_memory():
    model, optimizer = build(nn.Sequential(nn.Linear(64, 64)))
    model(torch.ones(64)).sum().backward()
    before = model.share_memory()[0].weight.clone()
    optimizer.step()
    assert model[0].weight.is_shared() and not torch.equal(model[0].weight, before)


def test_an_optimizer_that_is_dropped_takes_its_stand_ins_along():
    model = nn.Linear(64, 64)
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD)
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    del optimizer
    model(torch.ones(64)).sum().backward()
    assert model.bias.grad.eq(1).all()
