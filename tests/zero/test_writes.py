"""A write through `.data` changes no version counter, and the masters would overwrite it."""

import copy
import random
import warnings

import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, run_ranks
from torch import nn
from zero_support import layers

import mxshard as mx
from mxshard.zero.write_watch import Sampler

WRITES = {
    "whole": lambda layer: layer.weight.data.clamp_(-0.01, 0.01),
    "row": lambda layer: layer.weight.data[37].zero_(),
    "column": lambda layer: layer.weight.data[:, 5].zero_(),
    "bias": lambda layer: layer.bias.data[11].zero_(),
}


def after_steps(model, steps):
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, param_dtype=torch.bfloat16)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 96))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("steps_before", [0, 2, 3, 5])
def test_a_write_through_data_is_refused_at_any_step(write, steps_before):
    optimizer = after_steps(model := two_layers(), steps_before)
    WRITES[write](model[1])
    with pytest.raises(ValueError, match=r"1\.(weight|bias) was changed outside ZeroOptimizer"):
        optimizer.step()


@pytest.mark.parametrize("cols", [2, 64, 65, 384, 510, 511, 1200])
def test_a_zeroed_row_of_decoded_fp32_is_noticed_although_its_low_words_stay_zero(device, cols):
    weight = torch.ones(12, cols, device=device)
    sampler = Sampler([weight])
    for row in weight:
        before = sampler.read()
        row.zero_()
        assert not torch.equal(sampler.read(), before)


def test_a_new_storage_at_a_parameters_old_address_is_sampled():
    weight = torch.from_numpy(memory := torch.ones(12, 64).numpy())
    sampler = Sampler([weight])
    samples.reallocate(weight, memory, torch.zeros(12, 64))
    assert not sampler.read().any()


def steps_in_another_layout():
    models = layers(), layers()
    for model in models:
        optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, lr=0.1)
        if model is models[1]:
            model[2].weight.data = model[2].weight.data.T.contiguous().T
        for _ in range(2):
            sum(param.square().sum() for param in model.parameters()).backward()
            optimizer.step()
    assert "2.weight" in optimizer.report().cast and not models[1][2].weight.is_contiguous()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_weight_that_is_given_another_layout_keeps_its_values(backend):
    run_ranks(2, steps_in_another_layout, backend=backend)


@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_checksums_notice_one_element_between_the_samples(steps_before):
    optimizer = after_steps(model := two_layers(), steps_before)
    model[1].weight.data[0, 1] = 3.0
    with pytest.raises(ValueError, match=r"1\.weight was changed outside ZeroOptimizer"):
        optimizer.step()


def test_frozen_weights_get_a_checksum_at_the_same_steps_and_not_at_every_one():
    (model := two_layers())[1].requires_grad_(False)
    optimizer = after_steps(model, 4)
    model[1].weight.data[0, 1] = 3.0
    for _ in range(3):
        optimizer.step()
    with pytest.raises(ValueError, match=r"1\.weight was changed outside ZeroOptimizer"):
        optimizer.step()


@pytest.mark.parametrize("moves", [False, True])
def test_a_harmless_change_does_not_hide_a_write(moves):
    optimizer = after_steps(model := two_layers(), 2)
    if moves:
        model[0].bias.data = model[0].bias.data.clone()
    else:
        model[0].bias.detach().mul_(1)
    WRITES["row"](model[1])
    with pytest.raises(ValueError, match=r"1\.weight was changed outside ZeroOptimizer"):
        optimizer.clip_grad_norm_(1.0)


def copy_through_data(model, state):
    for name, param in model.named_parameters():
        param.data.copy_(state[name])


def assign_to_data(model, state):
    for name, param in model.named_parameters():
        param.data = state[name].clone()


RESTORES = {
    "load": nn.Module.load_state_dict,
    "assign": lambda model, state: model.load_state_dict(state, assign=True),
    "copy through data": copy_through_data,
    "assign to data": assign_to_data,
}


@pytest.mark.parametrize("restore", RESTORES)
@pytest.mark.parametrize("call", ["state_dict", "full_state_dict"])
def test_saving_says_that_it_holds_the_masters_and_not_what_was_restored_into_the_model(restore, call):
    optimizer = after_steps(model := two_layers(), 2)
    masters = optimizer.full_state_dict()
    RESTORES[restore](model, best := {name: -value for name, value in model.state_dict().items()})
    if (restore, call) == ("assign", "full_state_dict"):
        assert torch.equal(optimizer.full_state_dict()["1.weight"], best["1.weight"])
        return
    with pytest.warns(UserWarning, match=rf"was changed outside ZeroOptimizer, and {call}\(\) holds its master"):
        state = getattr(optimizer, call)()
    weight = state["1.weight"] if call == "full_state_dict" else state["model"]["1.weight"].flat
    assert torch.equal(weight.flatten(), masters["1.weight"].flatten())


def saves_around_an_average():
    optimizer = after_steps(model := layers(), 2)
    masters, held = optimizer.full_state_dict(), copy.deepcopy(model.state_dict())
    for restore in (nn.Module.load_state_dict, assign_to_data):
        restore(model, {name: -value for name, value in held.items()})
        with pytest.warns(UserWarning, match="was changed outside ZeroOptimizer"):
            optimizer.state_dict()
        restore(model, held)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*was changed outside")
            optimizer.state_dict()
    model.to("cpu", torch.float32)
    model[2].weight.untyped_storage().resize_(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*was changed outside")
        torch.testing.assert_close(optimizer.full_state_dict(), masters, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_saving_is_quiet_once_the_values_are_back_or_if_they_only_moved(backend):
    run_ranks(2, saves_around_an_average, backend=backend)


def one_rank_writes():
    optimizer = after_steps(model := layers(), 2)
    for param in model.parameters():
        param.data = param.data.clone()
    for _ in range(2):  # the samples follow the parameters to their new addresses
        optimizer.step()
    if dist.get_rank() == 1:
        WRITES["row"](model[2])
    with pytest.raises(ValueError, match=r"2\.weight was changed outside ZeroOptimizer"):
        optimizer.step()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_write_on_one_rank_is_refused_on_all(backend):
    run_ranks(2, one_rank_writes, backend=backend)


@pytest.mark.parametrize("seed", range(3))
def test_the_samples_reach_every_row_and_nothing_else(device, seed):
    draw = random.Random(seed)
    for dtype in (torch.bfloat16, torch.float32):
        shapes = [(), (0,), (draw.randint(600, 1500),), (4, 3, 3, 3), (5, 1), (3, 509), (2, draw.randint(510, 2000))]
        memories = [torch.zeros(torch.Size(shape).numel() + 2, dtype=dtype, device=device) for shape in shapes]
        tensors = [memory[1:-1].view(shape) for memory, shape in zip(memories, shapes, strict=True)]
        sampler = Sampler(tensors)
        for memory in memories:
            memory[0] = memory[-1] = 1 / 3
        assert not sampler.read().any()
        for index, tensor in enumerate(tensors):
            if tensor.numel():
                tensor[draw.randrange(len(tensor)) if tensor.dim() else ...] = 1 / 3
                changed = [bool(part.any()) for part in sampler.read().split(sampler.counts)]
                assert changed == [other is tensor for other in tensors], (dtype, shapes[index])
                tensor.zero_()
