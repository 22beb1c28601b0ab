"""compute="fp8" under ZeroOptimizer, on real ranks."""

import copy

import oracle
import oracle_products
import pytest
import torch
import torch.distributed as dist
from oracle_products import assert_is_product
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn

import mxshard as mx
from mxshard.compute.fp8_weight import FP8Weight


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1040), nn.Linear(1040, 1024).requires_grad_(False), nn.Linear(1024, 64))
    return model.to(rank_device())


def batch(seed, width=1024):
    return torch.randn(12, width, generator=torch.Generator().manual_seed(seed)).to(rank_device(), torch.bfloat16)


def train(model, optimizer, seed):
    model(batch(seed + dist.get_rank())).float().square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad()


def steps_on_the_fp8_gradient():
    model, hooked = build(), []
    weight = model[0].weight
    weight.tag = "kept"
    weight.register_hook(lambda grad: hooked.append(grad.shape))
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, compute="fp8", param_dtype=torch.bfloat16, lr=1.0)
    assert model[0].weight is weight and isinstance(weight, FP8Weight) and weight.tag == "kept"
    assert optimizer.report().fp8 == ("0.weight", "1.weight") and list(optimizer.report().decoded) == ["2.weight"]
    for step in range(2):
        before, x, grad = optimizer.full_state_dict(), batch(step), batch(step + 10, 1040) / 64
        (y := model[0](x)).backward(grad)
        optimizer.step()
        forward, _, of_weight = oracle_products.products(x, before["0.weight"], grad)
        assert_is_product(y, *forward, before["0.bias"].bfloat16().double())
        update = before["0.weight"] - optimizer.full_state_dict()["0.weight"]
        assert_is_product(update.to(y), *of_weight)
    assert len(hooked) == 2

    masters, saved = optimizer.full_state_dict(), copy.deepcopy(model).cpu().state_dict()
    for name in ("0.weight", "1.weight", "2.weight"):
        oracle.assert_same_bits(saved[name], oracle.round_trip(masters[name], "square", mx.SQUARE, torch.bfloat16))
    with pytest.raises(RuntimeError, match="Change its master"), torch.no_grad():
        weight[0].zero_()
    optimizer.remove()
    assert type(weight) is nn.Parameter and torch.equal(weight.cpu(), masters["0.weight"].bfloat16())
    model[0](x).backward(grad)
    assert type(weight.grad) is torch.Tensor and len(hooked) == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_model_holds_planes_and_steps_on_the_fp8_gradient(backend):
    run_ranks(2, steps_on_the_fp8_gradient, backend=backend)


def resumes():
    def optimizer_of(model, compute="fp8"):
        return mx.ZeroOptimizer(model, torch.optim.AdamW, compute=compute, param_dtype=torch.bfloat16)

    straight, resumed = build(), build()
    first = optimizer_of(straight)
    train(straight, first, 0)
    train(resumed, optimizer_of(resumed), 5)
    second = optimizer_of(resumed)  # it takes over a model that already holds planes
    second.load_state_dict(first.state_dict())
    for model, optimizer in ((straight, first), (resumed, second)):
        train(model, optimizer, 2)
    ours, theirs = second.full_state_dict(), first.full_state_dict()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    optimizer_of(resumed, "decoded").load_state_dict(first.state_dict())
    assert type(resumed[0].weight) is nn.Parameter and torch.equal(resumed[0].weight, straight[0].weight)
    with pytest.raises(ValueError, match="needs one square E4M3 plane"):
        mx.ZeroOptimizer(build(), torch.optim.AdamW, None, compute="fp8")


@pytest.mark.parametrize("backend", BACKENDS)
def test_checkpoints_resume_exactly_and_load_without_fp8(backend):
    run_ranks(2, resumes, backend=backend)
