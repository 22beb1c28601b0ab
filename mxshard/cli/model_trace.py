"""Builds a model on the meta device, and notes what its forward pass computes, moves and keeps."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mxshard.storage.model_config import SIZES

LOSS, ATTENTION = "loss", "attention"  # transformers' functions, which a trace tells from the modules that call them
Place = tuple[nn.Module, nn.Module | str]  # the running layer, or else the model; and what runs innermost

_LEFT_OUT = "attn_implementation", "_attn_implementation", "output_router_logits"  # their code needs real tensors
_TASKS = "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "MASKED_LM"
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}  # left operands


def build(fields: dict[str, Any], lora: int | None = None) -> Any:
    """In BF16. Fields without a `model_type` are Llama's, if they give its sizes and nothing that it lacks."""
    import transformers

    fields = fields if "model_type" in fields else fields.get("text_config") or fields
    if "model_type" not in fields and not set(SIZES) <= fields.keys() <= transformers.LlamaConfig().to_dict().keys():
        raise ValueError("it has no model_type; add that, or pass the config.json of a transformers model")
    fields = {"model_type": "llama"} | {name: value for name, value in fields.items() if name not in _LEFT_OUT}
    if (name := fields["model_type"]) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers does not know its model_type, {name!r}; upgrade it, or name one that is alike")
    config = transformers.AutoConfig.for_model(**transformers.PreTrainedConfig._decode_special_floats(fields))
    config.get_text_config().use_cache = False
    mappings = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS)
    if (kind := next((each[type(config)] for each in mappings if type(config) in each), None)) is None:
        raise ValueError(f"a {name} model predicts no tokens; pass the config of a language model")
    with torch.device("meta"):
        model = kind._from_config(config, dtype=torch.bfloat16)
        if lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    return model.bfloat16().train()


class Call(NamedTuple):
    """One operator of the forward pass."""

    place: Place
    moved: int  # bytes read and written; none for a view
    gradients: int  # how many of its operands need one
    product: tuple[int, int, int] | None  # the rows, the summed side and the columns
    attention: int  # multiply-adds


class Trace(TorchDispatchMode):
    """The forward pass of a model that `build` made. It runs whole sequences, and `scale` times those are `tokens`."""

    def __init__(self, model: Any, tokens: int, sequence: int) -> None:
        super().__init__()
        text = vars(model.config.get_text_config())
        limit = not text.get("rope_parameters") and (text.get("max_position_embeddings") or text.get("max_seq_len"))
        sequence = min(sequence, tokens, limit or tokens)
        ids = torch.zeros(round(tokens / sequence), sequence, dtype=torch.int64, device="meta")
        self.model, self.tokens, self.scale = model, tokens, tokens / ids.numel()
        self.layers = list(_layers_in(model))
        self.calls: list[Call] = []
        self.kept: dict[torch.UntypedStorage, Counter[Place]] = defaultdict(Counter)  # the bytes that each place views
        self.inputs: dict[nn.Module | str, tuple[nn.Module, list[int]]] = {}  # its layer, and each tensor's elements
        self._place: Place = model, model
        self._known = {LOSS, ATTENTION, *model.modules()}  # transformers also wraps mere functions in modules
        self._routed = self._experts = 0  # the latest router's choices, and among how many
        with self, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(self._keep, lambda _: torch.empty(0)):
            self._follow(ids)
        for param in model.parameters():
            self.kept.pop(param.untyped_storage(), None)
        self.uses_sdpa = any(call.attention for call in self.calls)

    def input(self, name: nn.Module | str, index: int = 0) -> float:
        """The elements of one of its inputs, with all the tokens."""
        return self.scale * sum(self.inputs[name][1][index : index + 1]) if name in self.inputs else 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs, kwargs = func.overloadpacket.__name__, _tensors(args), kwargs or {}
        if inputs and inputs[0].is_meta and (values := self._values(name, inputs[0], kwargs)) is not None:
            return values
        result, product, attention = func(*args, **kwargs), None, 0
        is_view = func.is_view or name == "_unsafe_view" or "empty" in name
        moved = 0 if is_view else sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs + _tensors(result))
        if name == "topk":
            self._routed, self._experts = result[1].numel(), args[0].shape[-1]
        elif name in _PRODUCTS:
            inputs = inputs[_PRODUCTS[name] :][:2]
            product = math.prod(result.shape[:-1]), inputs[0].shape[-1], result.shape[-1]
        elif name == "_scaled_dot_product_efficient_attention":  # given a mask, it skips no block
            attention = (args[0].numel() + result[0].numel()) * args[1].shape[-2] // (2 if True in args[6:] else 1)
        self.calls.append(Call(self._place, moved, sum(x.requires_grad for x in inputs), product, attention))
        return result

    def _values(self, name: str, x: Tensor, kwargs: dict[str, Any]) -> Any:
        """For code that reads a tensor: nothing is padded, and all experts get equally many tokens."""
        if name == "_local_scalar_dense":
            return True if x.dtype == torch.bool else 0
        experts = self._experts
        is_by_expert = x.shape in ((experts,), (experts + 1,))  # one more may stand for those of other ranks
        if name == "nonzero" and experts:
            rows = x.new_empty(self._routed // experts, x.dim(), dtype=torch.int64)
            return torch.arange(experts)[:, None] if is_by_expert else rows
        is_read = name == "_to_copy" and kwargs.get("device") == torch.device("cpu")
        return (self._routed + torch.arange(experts)) // experts if is_read and is_by_expert else None

    def _keep(self, tensor: Tensor) -> None:
        self.kept[tensor.untyped_storage()][self._place] += tensor.nbytes

    def _run(self, name: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self._place
        self._place = name if name in self.layers else outer[0], name if name in self._known else outer[1]
        self.inputs[name] = self._place[0], [x.numel() for x in _tensors((args, kwargs))]
        result = function(*args, **kwargs)
        self._place = outer
        return result

    def _follow(self, ids: Tensor) -> None:
        from transformers import AttentionInterface
        from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

        get, run = AttentionInterface.get_interface, self._run
        losses = [name for name, function in LOSS_MAPPING.items() if function is ForCausalLMLoss]
        with (
            mock.patch("torch.nn.Module.__call__", lambda module, *a, **k: run(module, module._call_impl, *a, **k)),
            mock.patch.object(AttentionInterface, "get_interface", lambda *a: partial(run, ATTENTION, get(*a))),
            mock.patch.dict(LOSS_MAPPING, dict.fromkeys(losses, partial(run, LOSS, ForCausalLMLoss))),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", _one_kernel),
            mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext()),  # meta has none
        ):
            self.model(input_ids=ids, labels=ids)


def _one_kernel(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **options: Any) -> Tensor:
    """Attention, as on a GPU. The meta device would compute it in plain torch."""
    bias, is_causal = None if attn_mask is None else attn_mask.to(query.dtype), bool(options.get("is_causal"))
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal)[0]


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists, unless they have no modules inside."""
    for child in module.children():
        yield from [child] if isinstance(module, nn.ModuleList) and child._modules else _layers_in(child)


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]
