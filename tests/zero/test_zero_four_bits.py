"""Training on weights of four bits under ZeRO, and a frozen base in four bits."""

import oracle_four_bits
import pytest
import torch
import torch.distributed as dist
import transformers
from four_bit_models import build, decoded, inputs, output_under, partners
from ranks import BACKENDS, rank_device, run_ranks

import mxshard as mx


def assert_holds_the_cast(model, optimizer, masters, recipe):
    for name, tensor in optimizer.planes().items():
        oracle_four_bits.assert_exact(
            tensor, masters[name], recipe, [masters[each] for each in partners(name, masters)]
        )
    assert torch.equal(model(inputs()), output_under(masters | decoded(masters, recipe), inputs()))


def trains():
    for recipe, kind in (
        (mx.NVFP4, torch.optim.AdamW),
        (mx.NVFP4_SQUARE, torch.optim.SGD),
        (mx.MXFP4, torch.optim.AdamW),
    ):
        model = build()
        optimizer = mx.ZeroOptimizer(model, kind, recipe, bucket_size=9000, lr=0.02)
        for step in range(2):
            model(inputs(step + dist.get_rank())).square().mean().backward()
            optimizer.step()
            assert_holds_the_cast(model, optimizer, optimizer.full_state_dict(), recipe)
        assert optimizer.report().mxfp8_bytes < 0.33 * optimizer.report().bf16_bytes
    with pytest.raises(ValueError, match="freeze both or neither"):
        mx.ZeroOptimizer(build(frozen=("up_proj",)), torch.optim.AdamW, mx.NVFP4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_model_trains_on_the_uncut_cast(backend):
    run_ranks(3, trains, backend=backend)


def freezes():
    for frozen, recipe in (("nvfp4", mx.NVFP4), ("mxfp4", mx.MXFP4)):
        model = build(frozen=True)
        optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, frozen=frozen, bucket_size=1000)
        assert_holds_the_cast(model, optimizer, build().state_dict(), recipe)
        optimizer.load_full_state_dict(optimizer.full_state_dict())
        assert_holds_the_cast(model, optimizer, build().state_dict(), recipe)
        optimizer.load_full_state_dict(others := build(seed=1).state_dict())
        assert_holds_the_cast(model, optimizer, others, recipe)

        expected = model(inputs())
        with torch.autocast(rank_device().type, torch.bfloat16):
            assert torch.equal(model(inputs()), output_under(others | decoded(others, recipe), inputs()))
        compiled = torch.compile(model, backend="aot_eager")(inputs())
        compiled.sum().backward()
        assert torch.equal(compiled, expected)
        optimizer.remove()
        assert torch.equal(model(inputs()), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_frozen_base_holds_the_uncut_cast(backend):
    run_ranks(2, freezes, backend=backend)


@pytest.mark.parametrize("frozen", ["nvfp4", "mxfp4"])
def test_frozen_experts_take_under_three_tenths_of_bf16(frozen, device):
    sides = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **sides
    )
    torch.manual_seed(0)
    model, twin = (
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device) for _ in range(2)
    )
    model.requires_grad_(False).model.embed_tokens.requires_grad_(True)
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, frozen=frozen, compute="auto")
    for norm in (model.model.layers[0].input_layernorm, model.model.layers[0].post_attention_layernorm):
        norm.register_forward_hook(lambda *_: None)  # a fused layer would round otherwise
    planes = [tensor.rowwise for tensor in optimizer.planes().values()]
    assert sum(len(plane.shape) == 3 for plane in planes) == 2
    assert all(sum(each.nbytes for each in plane.tensors()) <= 0.29 * 2 * plane.shape.numel() for plane in planes)
    twin.load_state_dict(dict(model.named_parameters()))
    tokens = torch.arange(16, device=device)[None]
    ours, theirs = (each(tokens, labels=tokens) for each in (model, twin))
    ours.loss.backward()
    optimizer.step()
    assert torch.equal(ours.logits, theirs.logits)  # a fused loss rounds otherwise


def test_weights_that_are_stored_inputs_first_get_a_warning():
    with pytest.warns(UserWarning, match=r"0.weight and its like are stored as \[inputs, outputs\]"):
        mx.ZeroOptimizer(torch.nn.Sequential(transformers.Conv1D(64, 64)), torch.optim.AdamW, mx.MXFP4)
    square = mx.ZeroOptimizer(torch.nn.Sequential(transformers.Conv1D(64, 64)), torch.optim.AdamW, mx.NVFP4_SQUARE)
    assert not square.report().notes
