"""Frozen weights under ZeroOptimizer, on real ranks."""

import copy

import adapted
import oracle
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from adapted import FROZEN, assert_holds_the_cast, build, live_bytes, loss_of, train
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn

import mxshard as mx
from mxshard.compute import choice as compute
from mxshard.weights.byte_backed import ByteBacked


def optimizer_of(model, frozen="mxfp8", **options):
    return mx.ZeroOptimizer(model, torch.optim.AdamW, frozen=frozen, lr=0.01, **options)


def trains_alike():
    compute.SHORTEST_SIDE = 32
    for recipe, products, dtype, autocasts in [
        (mx.SQUARE, "decoded", torch.bfloat16, False),
        (mx.SQUARE, "fp8", torch.bfloat16, False),
        (mx.Recipe(("rowwise",), torch.float8_e5m2), "decoded", torch.float32, True),
    ]:
        losses = {}
        for frozen in ("masters", "mxfp8"):
            optimizer = optimizer_of(model := build(), frozen, recipe=recipe, compute=products, param_dtype=dtype)
            for step in range(2):
                with torch.autocast(rank_device().type, torch.bfloat16, autocasts):
                    losses[frozen, step] = loss_of(model, step, dtype)
                losses[frozen, step].backward()
                optimizer.step()
            with torch.inference_mode():
                losses[frozen, 2] = loss_of(model, 2, dtype)
        assert all(torch.equal(losses["mxfp8", step], losses["masters", step]) for step in range(3))
        assert optimizer.report().frozen == FROZEN and bool(optimizer.report().fp8) == (products == "fp8")
        originals, planes = build().state_dict(), optimizer.planes()
        assert_holds_the_cast(model, originals, recipe)
        entries = {name: entry for name, entry in model.state_dict().items() if name in optimizer.report().frozen}
        saved, full = safetensors.torch.load(safetensors.torch.save(entries)), optimizer.full_state_dict()
        for name in FROZEN:
            oracle.assert_exact(planes[name], originals[name], recipe)
            for state, kind in ((saved, dtype), (full, torch.float32)):
                oracle.assert_same_bits(state[name], oracle.round_trip(originals[name], *recipe.planes, recipe, kind))


def decoded_bytes_saved_by(run):
    """Of tensors as large as a weight that autograd keeps."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = run()
    output.sum().backward()
    large = [each for each in saved if each.numel() >= 500 * 500]
    assert large
    return sum(each.nbytes for each in large if each.is_floating_point() and not isinstance(each, ByteBacked))


def keeps_only_bytes():
    ranks, shares = dist.get_world_size(), {}
    for frozen in ("masters", "mxfp8"):
        adapted.start_counting_bytes()
        model, bf16_bytes = adapted.wide_base()
        optimizer = optimizer_of(model, frozen)
        x = torch.ones(2, 1, device=rank_device(), dtype=torch.bfloat16)
        assert bool(decoded_bytes_saved_by(lambda: model(x))) == (frozen == "masters")  # noqa: B023
        optimizer.step()
        shares[frozen] = live_bytes() / bf16_bytes
        del model, optimizer
    assert 0.5 <= shares["mxfp8"] <= 0.53
    assert shares["masters"] <= 1.03 + 1.5 / ranks  # a BF16 share of the masters, and its cast

    optimizer_of(model := adapted.wide_base()[0].float())
    assert not decoded_bytes_saved_by(torch.autocast(rank_device().type, torch.bfloat16)(lambda: model(x)))


def resumes(folder):
    optimizer = optimizer_of(model := build(), bucket_size=10_000)
    train(model, optimizer)
    dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "bytes")
    state, expected = copy.deepcopy(optimizer.full_state_dict()), train(model, optimizer)
    for seed, frozen in ((0, "mxfp8"), (1, "mxfp8"), (1, "masters")):
        optimizer = optimizer_of(model := build(seed), frozen)
        dcp.load({"optimizer": optimizer}, checkpoint_id=folder / "bytes")
        assert train(model, optimizer) == expected
        if frozen == "mxfp8":  # the same base keeps its bytes, and another is cast from the checkpoint
            assert_holds_the_cast(model, state if seed else build().state_dict())

    # FP32 values are cast as they are, whatever dtype the frozen weights came in.
    originals = build(2).state_dict()
    for frozen in ("masters", "mxfp8"):
        optimizer = optimizer_of(build(dtype=torch.bfloat16), frozen)
        assert all(value.dtype == torch.float32 for value in optimizer.state_dict()["model"].values())
        optimizer.load_full_state_dict(originals)
        planes, full = optimizer.planes(), optimizer.full_state_dict()
        for name in FROZEN:
            oracle.assert_exact(planes[name], originals[name], mx.SQUARE)
        assert torch.equal(full["0.up.bias"], originals["0.up.bias"].cpu())


def refusals_and_removal():
    for options, message in [
        ({"frozen": None}, "frozen must be"),
        ({"recipe": None}, "keeps one plane"),
        ({"frozen": ("masters", "mxfp8")[dist.get_rank() == 1]}, "disagree on the options"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer_of(build(), **options)
    model = build()
    optimizer = optimizer_of(model, params=[param for param in model.parameters() if param.requires_grad])
    weight, loss = model[0].up.weight, loss_of(model).item()
    for write in (lambda: weight.data.add_(1), lambda: weight.T[3].zero_(), lambda: weight.copy_(weight * 2)):
        with pytest.raises(RuntimeError, match="first call remove"):
            write()
    model.to(rank_device()).load_state_dict(copy.deepcopy(model).state_dict())
    assert loss_of(copy.deepcopy(model)).item() == loss
    train(model, optimizer, steps=1)
    weight.requires_grad_(dist.get_rank() == 1)
    with pytest.raises(ValueError, match=r"0\.up\.weight cannot be unfrozen"):
        train(model, optimizer, steps=1)
    weight.requires_grad_(False)

    decoded = weight.clone()
    optimizer.remove()
    assert type(weight) is nn.Parameter and model[0].up.weight is weight and torch.equal(weight, decoded)
    weight.add_(1)

    optimizer_of(model := build())
    loss = loss_of(model).item()
    optimizer_of(model)  # it takes the masters over
    assert loss_of(model).item() == loss


def reads_as_the_decoded_weight():
    optimizer_of(model := build())
    decoded = oracle.round_trip(build()[0].experts, "square", mx.SQUARE, torch.float32)
    for mode in (torch.enable_grad, torch.inference_mode):
        for read in (
            lambda weight: weight.mT.reshape(-1),
            lambda weight: weight.chunk(2, -1)[1],
            lambda weight: weight.unbind()[1].T[3:],
            lambda weight: weight[[1, 0]],
            lambda weight: weight.half()[1, 2, 3],
            lambda weight: weight[None].expand(3, -1, -1, -1),
            lambda weight: weight[:0],
        ):
            with mode():
                oracle.assert_same_bits(read(model[0].experts).clone(), read(decoded))
    assert model[0].experts.tolist() == decoded.tolist()


def frozen_weights(folder):
    trains_alike()
    keeps_only_bytes()
    reads_as_the_decoded_weight()
    resumes(folder)
    refusals_and_removal()


@pytest.mark.parametrize("backend", BACKENDS)
def test_loss_memory_checkpoints_and_refusals(backend, tmp_path):
    run_ranks(2, frozen_weights, tmp_path, backend=backend)


def compiled():
    model, _ = adapted.wide_base()
    optimizer = optimizer_of(model)
    x, blocks = torch.ones(2, 1, device=rank_device(), dtype=torch.bfloat16), {}
    for compiler in ("aot_eager", "inductor"):
        blocks[compiler] = torch.compile(model, backend=compiler, fullgraph=True)
        assert not decoded_bytes_saved_by(lambda: blocks[compiler](x))  # noqa: B023
        optimizer.step()
    assert torch.equal(blocks["aot_eager"](x), model(x))


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=pytest.mark.slow), BACKENDS[1]])
def test_compiled_code_saves_no_decoded_weight(backend):
    run_ranks(1, compiled, backend=backend)
