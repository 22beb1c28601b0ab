"""No master is lost: not to a write that changes no version counter, nor to a save, nor to the optimizer's end."""

import copy
import gc
import pickle

import oracle
import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn
from zero_support import batch, layers

import mxshard as mx

WRITES = {
    "whole": lambda layer: layer.weight.data.clamp_(-0.01, 0.01),
    "row": lambda layer: layer.weight.data[37].zero_(),
    "part of a row": lambda layer: layer.weight.data[37, 3:9].zero_(),
    "element": lambda layer: layer.weight.data[0, 1].neg_(),
    "swap": lambda layer: layer.weight.data[:2].copy_(layer.weight.data[:2].flip(0)),
    "numpy": lambda layer: layer.weight.detach().view(torch.int16).numpy()[5, 5:6].fill(1),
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
@pytest.mark.parametrize("steps_before", [0, 2, 5])
def test_a_write_through_data_is_refused_at_any_step(write, steps_before):
    optimizer = after_steps(model := two_layers(), steps_before)
    WRITES[write](model[1])
    with pytest.raises(ValueError, match=r"1\.(weight|bias) was changed outside ZeroOptimizer"):
        optimizer.step()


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
    torch.testing.assert_close(*(dict(model.named_parameters()) for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_weight_that_is_given_another_layout_keeps_its_values(backend):
    run_ranks(2, steps_in_another_layout, backend=backend)


def test_a_write_to_a_frozen_weight_stays_in_the_model_and_stops_a_save():
    (model := two_layers())[1].requires_grad_(False)
    optimizer = after_steps(model, 2)
    model[1].weight.data[0, 1] = 3.0
    optimizer.step()
    assert model[1].weight[0, 1] == 3
    with pytest.raises(ValueError, match=r"1\.weight was changed outside ZeroOptimizer"):
        optimizer.full_state_dict()


@pytest.mark.parametrize("moves", [False, True])
def test_a_harmless_change_does_not_hide_a_write(moves):
    optimizer = after_steps(model := two_layers(), 2)
    if moves:
        model[0].bias.data = model[0].bias.data.clone()
    else:
        model[0].bias.detach().mul_(1)
    WRITES["row"](model[1])
    with pytest.raises(ValueError, match=r"1\.weight was changed outside ZeroOptimizer"):
        optimizer.step()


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
def test_saving_never_gives_the_last_weights_for_those_that_were_restored(restore, call):
    optimizer = after_steps(model := two_layers(), 2)
    RESTORES[restore](model, best := {name: -value.bfloat16() for name, value in model.state_dict().items()})
    if (restore, call) == ("assign", "full_state_dict"):
        assert torch.equal(optimizer.full_state_dict()["1.weight"], best["1.weight"])
        return
    with pytest.raises(ValueError, match=r"0\.\w+ was (changed outside .*load_full_state_dict|replaced)"):
        getattr(optimizer, call)()


def test_the_state_dict_of_one_rank_holds_the_masters_until_a_write():
    optimizer = after_steps(model := two_layers(), 2)
    for name in ("0.weight", "1.weight"):
        oracle.assert_same_bits(model.state_dict()[name], two_layers().state_dict()[name])
    WRITES["element"](model[1])
    assert torch.equal(model.state_dict()["0.weight"], optimizer.handle.slots[id(model[0].weight)].master.view(64, 64))
    with pytest.raises(RuntimeError, match=r"1\.weight was changed outside ZeroOptimizer"):
        model.state_dict()["1.weight"].clone()


def saves_a_pretrained_model(folder):
    import peft
    from frameworks import llama

    optimizer = mx.ZeroOptimizer(model := llama(), torch.optim.SGD)
    for save in (
        lambda: model.save_pretrained(folder / "decoded", is_main_process=True),
        lambda: torch.save(model.state_dict(), folder / "decoded.pt"),
        lambda: copy.deepcopy(model.state_dict()),
        lambda: llama().load_state_dict(model.state_dict()),
    ):
        with pytest.raises(RuntimeError, match=r"q_proj\.weight holds decoded values.*full_state_dict\(\)"):
            save()
    with pytest.raises(TypeError, match=r"would lose the masters.*full_state_dict\(\)"):
        pickle.dumps(model)
    assert not list(folder.rglob("*.safetensors"))
    assert torch.equal(optimizer.full_state_dict()["lm_head.weight"], model.state_dict()["lm_head.weight"])

    adapted = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    mx.ZeroOptimizer(adapted, torch.optim.SGD)
    dist.barrier()
    adapted.save_pretrained(own := folder / f"adapter-{dist.get_rank()}")
    assert (own / "adapter_model.safetensors").exists()


def test_decoded_weights_are_never_saved_as_if_they_were_masters(tmp_path):
    run_ranks(2, saves_a_pretrained_model, tmp_path)


def trained(**options):
    optimizer = mx.ZeroOptimizer(model := layers(), torch.optim.AdamW, lr=1e-4, **options)
    model(batch(dist.get_rank()).to(model[0].weight.dtype)).square().mean().backward()
    optimizer.step()
    return model, optimizer, optimizer.full_state_dict()


def assert_holds(state, expected):
    assert state.keys() == expected.keys()
    for name, value in state.items():
        oracle.assert_same_bits(value, expected[name].to(value.dtype))


def masters_outlast_their_optimizer():
    for options in ({}, {"param_dtype": torch.bfloat16}, {"recipe": mx.NVFP4}):
        model, optimizer, masters = trained(**options)
        optimizer.remove()
        assert_holds(model.state_dict(), masters)
        assert_holds(optimizer.full_state_dict(), masters)

        model, optimizer, masters = trained(**options)
        del optimizer
        gc.collect()
        assert_holds(mx.ZeroOptimizer(model, torch.optim.SGD, bucket_size=100).full_state_dict(), masters)

    model, _, masters = trained(param_dtype=torch.bfloat16)
    best = masters["0.weight"].bfloat16()
    model[0].load_state_dict({"weight": best}, strict=False)
    model[1].weight.data[3, :9] = masters["1.weight"][3, :9] = 0
    second = mx.ZeroOptimizer(model, torch.optim.SGD)
    assert_holds(second.full_state_dict(), masters)
    second.load_full_state_dict(masters)
    model[0].load_state_dict({"weight": (best := -best)}, strict=False)
    second.remove()
    assert torch.equal(model[0].weight, best.to(rank_device()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_masters_are_restored_or_taken_over(backend):
    run_ranks(2, masters_outlast_their_optimizer, backend=backend)


def saves_around_an_average():
    optimizer = after_steps(model := layers(), 2)
    masters, held = optimizer.full_state_dict(), copy.deepcopy(model).state_dict()
    for restore in (nn.Module.load_state_dict, assign_to_data):
        restore(model, {name: -value for name, value in held.items()})
        restore(model, held)
        optimizer.state_dict()
    model.to("cpu", torch.float32)
    model[2].weight.untyped_storage().resize_(0)
    torch.testing.assert_close(optimizer.full_state_dict(), masters, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_saving_works_once_the_values_are_back_or_if_they_only_moved(backend):
    run_ranks(2, saves_around_an_average, backend=backend)


def one_rank_writes():
    optimizer = after_steps(model := layers(), 2)
    for param in model.parameters():
        param.data = param.data.clone()
    for _ in range(2):  # the guard follows the parameters to their new addresses
        optimizer.step()
    if dist.get_rank() == 1:
        WRITES["row"](model[2])
    with pytest.raises(ValueError, match=r"2\.weight was changed outside ZeroOptimizer"):
        optimizer.step()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_write_on_one_rank_is_refused_on_all(backend):
    run_ranks(2, one_rank_writes, backend=backend)
