"""torchtitan's own Trainer and debug models, on CPU ranks. It needs an environment of its own:

python3 -m venv .venv-titan
.venv-titan/bin/pip install torch==2.16.0 torchtitan==0.4.0 "tokenizers<1" ml_dtypes pytest pytest-timeout -e .
.venv-titan/bin/python -m pytest --slow tests/integrations/test_torchtitan.py
"""

import importlib.util
import json
import os
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
from frameworks import act_as_launched, run_example
from ranks import run_ranks
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import mxshard as mx
from mxshard.fsdp.private.groups import groups_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan"),
]


def causal_attention(query, key, value, *lengths, scale, enable_gqa=False, **others):
    heads_first = (each.transpose(0, 1) for each in (query, key, value))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(0, 1)


def add_product(total, left, right, dtype, *, out, **factors):
    return torch.addmm(total, left.to(dtype), right.to(dtype), out=out, **factors)


def stand_in_for_the_gpu():
    """torchtitan asks its device for memory statistics, and its attention and its FP32 products of BF16 need a GPU."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch._dynamo.config.disable = True
    from torchtitan.tools import utils

    device = mock.Mock()
    device.current_device.return_value, device.get_device_name.return_value = 0, "CPU"
    device.memory_stats.return_value, device.get_device_properties.return_value.total_memory = {}, 1
    utils.device_type, utils.device_module = "cpu", device
    utils.get_local_device = lambda: torch.device("cpu")
    from torchtitan.models.common.attention import attention

    attention.varlen_attn = causal_attention
    torch.library.impl("aten::mm.dtype", "cpu", lambda left, right, dtype: left.to(dtype) @ right.to(dtype))
    torch.library.impl("aten::addmm.dtype_out", "cpu", add_product)


def write_assets():
    """The debug configurations read a tokenizer and a text from these places."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "</s>", *map(str, range(100))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for folder in ("tokenizer", "c4_test"):
        Path("tests/assets", folder).mkdir(parents=True)
    tokenizer.save("tests/assets/tokenizer/tokenizer.json")
    Path("tests/assets/tokenizer/tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    texts = [" ".join(map(str, row.tolist())) for row in torch.randint(100, (64, 40))]
    Path("tests/assets/c4_test/data.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def config_of(name, expert_ranks):
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan_recipes.tests.models import llama3, qwen3

    build = llama3.llama3_debugmodel if name == "llama" else qwen3.qwen3_moe_debug
    config = build(seq_len=8, parallelism=ParallelismConfig(expert_parallel_degree=expert_ranks))
    if name == "moe":
        config.model.layers = config.model.layers[:1]  # each has 38 million weights
    config.training.steps, config.training.disable_cuda_graphs = 2, True
    return config


def watch(model, seen):
    """After each layer has run, compares its matrices with the cast of their masters."""
    names = {module: name for name, module in model.named_modules()}
    params = [param for group in groups_of(model) for param in group.params if param.sharded.dim() > 1]

    def compare(param, name):
        master, weight = param.sharded.detach(), getattr(*param.place).detach()
        assert master.to_local().numel() * 2 == master.numel()
        master = master.full_tensor()
        weight = weight.to_local() if isinstance(weight, DTensor) else weight
        if weight.shape != master.shape:  # this rank's experts
            master = master.chunk(2)[torch.distributed.get_rank()]
        oracle.assert_same_bits(weight, oracle.round_trip(master, "square", mx.SQUARE, torch.bfloat16))
        seen.setdefault(name, set()).add(master.double().sum().item())

    expected = set()
    for param in params:
        module, leaf = param.place
        name = f"{names[module]}.{leaf}".replace("._checkpoint_wrapped_module", "")
        if name.startswith("layers.") and "router" not in name:
            module.register_forward_hook(lambda *_, param=param, name=name: compare(param, name))
            expected.add(name)
    return expected


def check_every_block_weight_is_cast(name, expert_ranks):
    _clear_sharding_prop_cache()  # it would hand this model the equal meshes of the last one
    trainer, seen = config_of(name, expert_ranks).build(), {}
    (model,) = trainer.engine.model_parts
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    expected = watch(model, seen)
    (handle,) = run_example("torchtitan", config=mock.Mock(build=lambda: trainer))["handles"]
    cast = handle.report().cast
    assert cast.keys() == expected == seen.keys() and any(len(shape) > 2 for shape in cast.values())
    assert trainer.engine.num_completed_steps == 2 and all(len(masters) == 2 for masters in seen.values())


def set_up(folder):
    act_as_launched(folder)
    Path(own := f"rank{torch.distributed.get_rank()}").mkdir()
    os.chdir(own)
    os.environ["HF_HOME"] = os.path.abspath("cache")
    stand_in_for_the_gpu()
    write_assets()


def train_each_model(folder):
    set_up(folder)
    for name, expert_ranks in [("llama", 1), ("moe", 1), ("moe", 2)]:
        check_every_block_weight_is_cast(name, expert_ranks)


def test_the_debug_llama_and_moe(tmp_path):
    run_ranks(2, train_each_model, tmp_path, timeout=500)
