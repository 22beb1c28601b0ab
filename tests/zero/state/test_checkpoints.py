"""Checkpoints hold the masters whatever hooks do, and a load is whole or changes nothing."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import BACKENDS, run_ranks
from torch import nn
from zero_support import batch, layers

import mxshard as mx


def detach(module, state, prefix, _):
    state.update({key: value.detach() for key, value in state.items()})


def split(module, state, prefix, _):
    state[f"{prefix}top"], state[f"{prefix}bottom"] = state.pop(f"{prefix}weight").chunk(2)


def join(module, state, prefix, *_):
    state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}top"), state.pop(f"{prefix}bottom")])


def transpose(module, state, prefix, *_):
    state[f"{prefix}weight"] = state[f"{prefix}weight"].T.clone()


def drop(module, state, prefix, _):
    del state[f"{prefix}weight"]


def build(seed, hooks=(), steps=0, **options):
    model = layers(2, seed)
    model.register_buffer("count", torch.tensor(seed, device=model[0].weight.device))
    registers = model[1].register_state_dict_post_hook, model[1].register_load_state_dict_pre_hook
    for register, hook in zip(registers, hooks, strict=False):
        register(hook)
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, lr=0.01, **options)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    model(batch(dist.get_rank())).square().mean().backward()
    optimizer.step()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def hooks_lose_no_master(folder, group):
    masters = build(0, steps=1)[1].full_state_dict()
    for number, hooks in enumerate([(detach,), (split, join), (transpose, transpose), (drop,)]):
        model, optimizer = build(0, hooks, steps=1)
        dcp.save({"optimizer": optimizer}, checkpoint_id=folder / str(number), process_group=group)
        stored = {key: torch.zeros_like(value) for key, value in masters.items()}
        dcp.load({"optimizer": {"model": stored}}, checkpoint_id=folder / str(number), process_group=group)
        assert_same(stored, masters)

        full, (plain, _) = optimizer.full_state_dict(), build(3, hooks)
        plain.load_state_dict(full)
        assert_same(plain[1].weight.detach().cpu(), masters["1.weight"])
        resumed, from_full = build(1, hooks), build(2, hooks)
        dcp.load({"optimizer": resumed[1]}, checkpoint_id=folder / str(number), process_group=group)
        from_full[1].load_full_state_dict(full)
        assert_same(from_full[1].full_state_dict(), full)
        with pytest.raises(ValueError, match="same model"):
            from_full[1].load_full_state_dict({key: value for key, value in full.items() if key[0] != "1"})
        step(model, optimizer)
        step(*resumed)
        assert_same(resumed[1].full_state_dict(), optimizer.full_state_dict())


def a_refused_load_changes_nothing():
    (model, optimizer), (_, source) = build(0, steps=1), build(1, steps=2)
    before = copy.deepcopy(
        (model.state_dict(keep_vars=True), optimizer.full_state_dict(), list(optimizer.state.values()))
    )
    full, sharded, is_damaged = source.full_state_dict(), source.state_dict(), dist.get_rank() == 1
    for damage, message in [
        (lambda values: {key: value for key, value in values.items() if key != "count"}, "has no count"),
        (lambda values: values | {"extra": torch.ones(1)}, "has extra, which the model lacks"),
        (lambda values: values | {"count": torch.ones(2)}, "count has shape"),
        (lambda values: values | {"count": 3}, "not a tensor"),
        (lambda values: values | {"count": torch.ones((), device="meta")}, "meta device"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_full_state_dict(damage(full) if is_damaged else full)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(sharded | {"model": damage(sharded["model"])} if is_damaged else sharded)
    with pytest.raises(ValueError, match="has had a step"):
        optimizer.load_state_dict(sharded | {"started": {}} if is_damaged else sharded)
    assert_same((model.state_dict(keep_vars=True), optimizer.full_state_dict(), list(optimizer.state.values())), before)


def pieces_load_into_another_selection():
    (_, source), (_, optimizer) = build(0, steps=2), build(1, exclude=["0"])
    optimizer.load_state_dict(source.state_dict())
    assert_same(optimizer.full_state_dict(), source.full_state_dict())
    assert optimizer.state and all(state["step"] == 2 for state in optimizer.state.values())


def a_storage_writer_saves_in_the_background(folder, group):
    model, optimizer = build(0, steps=1)
    before = optimizer.full_state_dict()
    saving = dcp.async_save({"optimizer": optimizer}, storage_writer=dcp.FileSystemWriter(folder), process_group=group)
    step(model, optimizer)
    saving.result()
    dcp.load({"optimizer": optimizer}, checkpoint_id=folder, process_group=group)
    assert_same(optimizer.full_state_dict(), before)


def checkpoints(folder):
    group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
    hooks_lose_no_master(folder, group)
    a_refused_load_changes_nothing()
    pieces_load_into_another_selection()
    a_storage_writer_saves_in_the_background(folder / "background", group)


@pytest.mark.parametrize("backend", BACKENDS)
def test_checkpoints_are_whole(tmp_path, backend):
    run_ranks(2, checkpoints, tmp_path, backend=backend, timeout=90)


def test_a_parameter_that_was_left_out_is_saved_as_it_now_is():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    start = copy.deepcopy(model.state_dict())
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, params=model[1].parameters(), param_dtype=torch.bfloat16)
    nn.init.ones_(model[0].bias)
    saved = copy.deepcopy(optimizer.full_state_dict())
    assert_same(saved, start | {"0.bias": torch.ones(64)})
    nn.init.zeros_(model[0].bias)
    optimizer.load_full_state_dict(saved)
    assert model[0].bias.eq(1).all()
