"""In each of transformers' architectures, what is recognized computes its form, and what was fused stays fused."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiny_models import MODEL_TYPES, meta_model
from torch import nn

from mxshard.compute import stacks
from mxshard.compute.reading import Reading
from mxshard.compute.recognition import gated_form

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = {"llama", "gemma2", "phi3", "granitemoeshared", "lfm2", "gemma3n_text", "qwen3_moe", "gpt_oss", "deepseek_v4"}
# A line has a model type, and the classes in it that release 0.2 recognized.
LINES = (Path(__file__).parents[1] / "data" / "fused-classes.txt").read_text().splitlines()
FUSED = {model_type: set(classes) for model_type, *classes in map(str.split, LINES)}


def activated(gate, up, form):
    if form.limit:
        gate, up = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit)
    if form.function == "silu":
        return gate * torch.sigmoid(gate * form.sharpness) * (up + form.offset)
    return F.gelu(gate, approximate="tanh" if form.function == "gelu_tanh" else "none") * (up + form.offset)


def with_values(module):
    """They are large enough to cross a gate's limit."""
    module = copy.deepcopy(module).to_empty(device="cpu").double()
    for param in module.parameters():
        nn.init.normal_(param)
    return module


def check_mlp(module, form):
    inner = torch.cat([getattr(module, name).weight for name in form.inner])
    x = torch.randn(2, 3, inner.shape[1], dtype=torch.float64)
    expected = activated(*(x @ inner.T).chunk(2, -1), form.gate) @ getattr(module, form.down).weight.T
    for training in (True, False):
        torch.testing.assert_close(module.train(training)(x), expected)


def check_experts(module, form):
    """Against the class's own loop, which the node also replaces."""
    inner, down = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
    x, weights = torch.randn(3, inner.shape[2], dtype=torch.float64), torch.rand(3, 2, dtype=torch.float64)
    index = torch.tensor([[0, 1], [3, 0], [1, 2]]) % len(inner)
    hidden = torch.einsum("tkoi,ti->tko", inner[index], x) + (module.gate_up_proj_bias[index] if module.has_bias else 0)
    halves = (hidden[..., ::2], hidden[..., 1::2]) if form.is_interleaved else hidden.chunk(2, -1)
    rows = torch.einsum("tkoi,tki->tko", down[index], activated(*halves, form))
    expected = ((rows + (module.down_proj_bias[index] if module.has_bias else 0)) * weights[..., None]).sum(1)
    result = type(module).forward.__wrapped__(module, x, index, weights)
    assert (result - expected).norm() < 1e-5 * expected.norm()  # some loops compute in FP32


def recognized(model):
    """A module of each class and form, with the check of its form."""
    found = {}
    for module in model.modules():
        if stacks.is_transformers_experts(module):
            binding = stacks.ExpertsBinding(module, casts_both=True, is_auto=False)
            form = None if binding.obstacle(module) else binding.gate
            found[type(module), form] = module, form, check_experts
        elif sum(isinstance(child, nn.Linear) for child in module.children()) in (2, 3):
            form = gated_form(Reading(module, "forward").expression)
            found[type(module), form] = module, form, check_mlp
    return [each for each in found.values() if each[1]]


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=[pytest.mark.slow] * (each not in SAMPLE)) for each in MODEL_TYPES]
)
def test_what_is_recognized_computes_its_form(model_type):
    if (model := meta_model(model_type, 4)) is None:
        pytest.skip("transformers cannot build it from its default config")
    torch.manual_seed(0)
    found = recognized(model)
    expected = FUSED.get(model_type, set()) & {type(module).__name__ for module in model.modules()}
    assert expected <= {type(module).__name__ for module, _, _ in found} and (expected or model_type not in SAMPLE)
    for module, form, check in found:
        if sum(param.numel() for param in module.parameters()) < 30_000_000:
            check(with_values(module), form)
