"""LoRA with the real PEFT, on a base that FSDP2 or ZeRO holds as bytes."""

import importlib.util

import oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import rank_device, run_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mxshard as mx
from mxshard.compute import choice as compute

# The ranks import it, which takes seconds that this process need not spend too.
pytestmark = pytest.mark.skipif(importlib.util.find_spec("peft") is None, reason="needs peft")

LEARNING_RATE = 4.0  # one step must gain far more than the rounding of FP8 products moves the loss, about 0.001


def base():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 80, "intermediate_size": 101, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).to(rank_device())


def with_adapter():
    import peft

    return peft.get_peft_model(base(), peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))


def sharded(model, **options):
    mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    fully_shard(model.base_model.model.model.layers[0], mesh=mesh)
    return mx.enable_fsdp(fully_shard(model, mesh=mesh), frozen="mxfp8", **options)


def loss_of(model):
    tokens = torch.arange(3, 11, device=rank_device())[None] + dist.get_rank()
    return model(input_ids=tokens, labels=tokens).loss


def train(model, optimizer):
    before = loss_of(model)
    before.backward()
    optimizer.step()
    optimizer.zero_grad()
    after = loss_of(model).item()
    assert after < before.item()
    return after


def assert_merges(model, handle, folder, whole=lambda tensor: tensor):
    """The result is what PEFT alone makes of the oracle's decoded base and the saved adapter."""
    import peft

    with pytest.raises(RuntimeError, match="call remove"):
        model.merge_and_unload()
    handle.remove()
    merged, decoded = model.merge_and_unload().state_dict(), base()
    for param in decoded.model.layers.parameters():
        if param.dim() == 2:
            param.data = oracle.round_trip(param, "square", mx.SQUARE, torch.float32)
    expected = peft.PeftModel.from_pretrained(decoded, folder).merge_and_unload().state_dict()
    torch.testing.assert_close({name: whole(value) for name, value in merged.items()}, expected)


def under_fsdp(folder, products):
    import peft

    handle = sharded(model := with_adapter(), compute=products)
    assert len(handle.report().frozen) == 7
    loss = train(model, torch.optim.SGD(model.parameters(), lr=LEARNING_RATE))

    # The calls of Trainer and Accelerate, for full and for sharded state dicts.
    full = {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True}
    everything = get_model_state_dict(model, options=StateDictOptions(**full))
    adapter = get_model_state_dict(model, options=StateDictOptions(**full, ignore_frozen_params=True))
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=everything)
    dcp.save(peft.get_peft_model_state_dict(model), checkpoint_id=folder / "sharded")

    def load_shards(fresh):
        dcp.load(state := peft.get_peft_model_state_dict(fresh), checkpoint_id=folder / "sharded")
        peft.set_peft_model_state_dict(fresh, state)

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    for load in (
        load_shards,
        lambda fresh: set_model_state_dict(fresh, adapter, options=options),
        lambda fresh: set_model_state_dict(fresh, everything, options=options),
    ):
        sharded(fresh := with_adapter(), compute=products)
        load(fresh)
        assert loss_of(fresh).item() == loss
    (fresh := with_adapter()).load_adapter(folder, "default", is_trainable=True)
    sharded(fresh, compute=products)
    assert loss_of(fresh).item() == loss
    model.reshard()
    assert_merges(model, handle, folder, lambda tensor: tensor.full_tensor())


def under_zero(folder, products):
    def optimizer_of(model):
        return mx.ZeroOptimizer(model, torch.optim.SGD, compute=products, frozen="mxfp8", lr=LEARNING_RATE)

    optimizer = optimizer_of(model := with_adapter())
    assert len(optimizer.report().frozen) == 7
    loss = train(model, optimizer)
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    for is_loaded_first in (True, False):
        fresh = with_adapter()
        if is_loaded_first:
            fresh.load_adapter(folder, "default", is_trainable=True)
        resumed = optimizer_of(fresh)
        if not is_loaded_first:  # good for evaluation, but the masters do not have it
            fresh.load_adapter(folder, "default", is_trainable=True)
            with pytest.raises(ValueError, match="changed outside ZeroOptimizer"):
                resumed.step()
        assert loss_of(fresh).item() == loss
    assert_merges(model, optimizer, folder)


def adapters(folder, products):
    compute.SHORTEST_SIDE = 32
    under_fsdp(folder / "fsdp", products)
    under_zero(folder / "zero", products)


@pytest.mark.parametrize(
    "backend, products",
    [
        ("gloo", "decoded"),
        pytest.param("gloo", "fp8", marks=pytest.mark.slow),
        *(pytest.param("nccl", products, marks=pytest.mark.gpu) for products in ("decoded", "fp8")),
    ],
)
def test_adapters_save_load_and_merge(backend, products, tmp_path):
    run_ranks(2, adapters, tmp_path, products, backend=backend)
