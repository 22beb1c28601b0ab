"""What ZeroOptimizer makes of other optimizers, and of models that need FP32 in places."""

import importlib.util

import pytest
import torch
import transformers
from torch import nn

import mxshard as mx


class Custom(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, direction=None):
        super().__init__(params, {"lr": lr})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param -= group["lr"] * self.direction(param, param.grad)


NOT_ELEMENTWISE = {
    "the gradient's norm": lambda param, grad: grad / grad.norm(),
    "the weight's norm": lambda param, grad: grad * param.norm(),
    "centred rows": lambda param, grad: grad - grad.mean(-1, keepdim=True) * (grad.dim() > 1),
    "clipping": lambda param, grad: grad / (grad.abs().max() / 10).clamp(min=1),
}
ELEMENTWISE = {"signs": lambda param, grad: grad.sign(), "noise": lambda param, grad: grad + torch.randn_like(grad)}


@pytest.mark.parametrize("direction", NOT_ELEMENTWISE.values(), ids=NOT_ELEMENTWISE)
def test_an_optimizer_that_is_not_elementwise_is_refused_whatever_its_name(direction):
    with pytest.raises(ValueError, match=r"Custom is not elementwise.*FSDP2"):
        mx.ZeroOptimizer(nn.Sequential(nn.Linear(64, 64)), Custom, direction=direction)


@pytest.mark.parametrize("direction", ELEMENTWISE.values(), ids=ELEMENTWISE)
def test_an_elementwise_optimizer_of_the_users_own_steps(direction):
    optimizer = mx.ZeroOptimizer(model := nn.Sequential(nn.Linear(64, 64)), Custom, direction=direction)
    before = optimizer.full_state_dict()["0.weight"]
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    assert (optimizer.full_state_dict()["0.weight"] < before).float().mean() > 0.7


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
def test_an_optimizer_with_quantized_state_is_refused_at_once():
    from torchao.optim import AdamW8bit

    with pytest.raises(ValueError, match="AdamW8bit cannot step flat pieces"):
        mx.ZeroOptimizer(nn.Sequential(nn.Linear(64, 64)), AdamW8bit)


def test_matrices_that_are_left_out_are_said_not_to_be_cast():
    model = nn.Sequential(nn.Linear(64, 64))
    with pytest.warns(UserWarning, match=r"0\.weight and its like are not cast.*FSDP2"):
        mx.ZeroOptimizer(model, torch.optim.AdamW, params=[model[0].bias])


_SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
_EXPERTS = {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
_EXPERTS |= {"num_key_value_heads": 2, "n_group": 1, "topk_group": 1}
MODELS = {
    "Glm4MoeForCausalLM": _SIZES | _EXPERTS,
    "DeepseekV3ForCausalLM": _SIZES | _EXPERTS | {"kv_lora_rank": 32, "q_lora_rank": 32},
    "MambaForCausalLM": {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1},
    "T5ForConditionalGeneration": {"vocab_size": 64, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 1},
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_param_dtype_keeps_in_fp32_what_from_pretrained_does(name, dtype, tmp_path):
    kind = getattr(transformers, name)
    (model := kind(kind.config_class(**MODELS[name]))).save_pretrained(tmp_path)
    mx.ZeroOptimizer(model, torch.optim.SGD, param_dtype=dtype)
    ours, theirs = (
        {name: tensor.dtype for name, tensor in (*each.named_parameters(), *each.named_buffers())}
        for each in (model, kind.from_pretrained(tmp_path, dtype=dtype))
    )
    assert ours == theirs
