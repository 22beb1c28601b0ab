"""Small causal models, and their results with and without fused layers."""

import copy

import torch
import transformers
from tiny_models import _shrunk

import mxshard as mx


def causal_model(model_type="qwen3", depth=2, dtype=torch.float32, **settings):
    """Its norms, biases and other vectors are far from their neutral values."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = _shrunk(kind().to_dict(), depth)
    if "qk_rope_head_dim" in config:
        config["head_dim"] = config["qk_rope_head_dim"]
    elif config.get("num_attention_heads") == config.get("num_key_value_heads") == 2:
        config["num_key_value_heads"] = 1
    config = kind.from_dict(config | settings)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < 30_000_000
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for param in model.parameters():
        param.data += torch.randn_like(param) * (0.3 if param.dim() == 1 else 0.05)
    return model.train()


def tokens(device="cpu", sequences=2, length=12):
    return torch.randint(3, 300, (sequences, length), generator=torch.Generator().manual_seed(1)).to(device)


def results(model, **inputs):
    """The loss, the logits and each gradient."""
    model.zero_grad()
    torch.manual_seed(2)
    ids = inputs.pop("input_ids") if "input_ids" in inputs else tokens(model.device)
    output = model(input_ids=ids, labels=ids, **inputs)
    output.loss.backward()
    grads = {name: param.grad for name, param in model.named_parameters() if param.grad is not None}
    return {"loss": output.loss.detach(), "logits": output.logits.detach(), **grads}


def plain_and_fused(model, **options):
    """Two copies that multiply the same cast weights, and the second one's handle."""
    plain, fused = copy.deepcopy(model), copy.deepcopy(model)
    mx.enable(plain, compute="decoded", **options)
    return plain, fused, mx.enable(fused, compute="fp8", **options)


def assert_near(found, expected, tolerance):
    """Each tensor's error is relative to its norm. One that only holds rounding errors is compared with the others."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * torch.stack([each.float().square().mean().sqrt().cpu() for each in expected.values()]).median()
    for name, each in expected.items():
        assert (found[name].shape, found[name].dtype) == (each.shape, each.dtype), name
        error = (found[name].float() - each.float()).norm() / (each.float().norm() + floor * each.numel() ** 0.5)
        assert error < tolerance, f"{name} differs by {error:.2e}"


def fused_nodes(tensor):
    """The names of the fused nodes in the graph behind a tensor."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return sorted(node.name() for node in seen if "Mixer" in node.name())
