"""Builds a model on the meta device, and notes what its forward pass computes, moves and keeps."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import huggingface_hub
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mxshard.storage.model_config import SIZES, read_fields

Stack = tuple[nn.Module, ...]  # the modules that are running, outermost first

_LEFT_OUT = "attn_implementation", "_attn_implementation", "output_router_logits"  # their code needs real tensors
_TASKS = "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "MASKED_LM"
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}  # left operands


def config_fields(model: str) -> dict[str, Any]:
    """`model` is a name on the hub, a config.json, or its folder."""
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not path.exists() and path.suffix != ".json":
        path = Path(huggingface_hub.hf_hub_download(model, "config.json"))
    return read_fields(path)


def config_of(fields: dict[str, Any]) -> Any:
    """Fields without a `model_type` are Llama's, if they give its sizes and nothing that it lacks."""
    import transformers

    if "model_type" not in fields:
        fields = fields.get("text_config") or fields
    if "model_type" not in fields and not set(SIZES) <= fields.keys() <= transformers.LlamaConfig().to_dict().keys():
        raise ValueError("it has no model_type; add that, or pass the config.json of a transformers model")
    fields = {"model_type": "llama"} | {name: value for name, value in fields.items() if name not in _LEFT_OUT}
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} does not know its model_type, {fields['model_type']!r}; upgrade "
            "transformers, or name a model_type that has the same layers"
        )
    return transformers.AutoConfig.for_model(**copy.deepcopy(fields))


def longest_sequence(config: Any) -> float:
    """Rotary positions have no limit."""
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if limit and not getattr(text, "rope_parameters", None) else math.inf


def build(config: Any, lora: int | None = None) -> nn.Module:
    """In BF16, as FSDP2 gathers it. `lora` is the rank of PEFT's adapters on every linear layer."""
    import transformers

    mappings = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS)
    if (kind := next((each[type(config)] for each in mappings if type(config) in each), None)) is None:
        raise ValueError(f"a {config.model_type} model predicts no tokens; pass the config of a language model")
    config.get_text_config().use_cache = False
    with torch.device("meta"):
        model = kind._from_config(config, dtype=torch.bfloat16)
        if lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    return model.bfloat16().train()


class Call(NamedTuple):
    """One operator of the forward pass."""

    stack: Stack
    moved: int  # bytes read and written; none for a view
    gradients: int  # how many of its operands need one
    product: tuple[int, int, int] | None = None  # the rows, the summed side and the columns
    attention: int = 0  # multiply-adds


class CausalLoss(nn.Module):
    """transformers' `ForCausalLMLoss`, as a module, so that a trace can tell its operators from the model's."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


class Trace(TorchDispatchMode):
    """The forward pass of `loss_of(ids)`, which runs `model`. By default that is transformers' own loss.

    Attributes:
        scale: `tokens` over the tokens that were traced, which are whole sequences.
        kept: For each storage that autograd keeps, the places that keep it.
        inputs: The elements of each called module's first input.
        routed, experts: The choices that the latest router made, and among how many experts.
    """

    def __init__(
        self, model: nn.Module, tokens: int, sequence: int, loss_of: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        sequence = min(sequence, tokens)
        ids = torch.zeros(round(tokens / sequence), sequence, dtype=torch.int64, device="meta")
        self.model, self.scale = model, tokens / ids.numel()
        self.calls: list[Call] = []
        self.kept: dict[torch.UntypedStorage, list[Stack]] = {}
        self.inputs: dict[nn.Module, int] = {}
        self.stack: Stack = ()
        self.routed = self.experts = 0
        keeping = torch.autograd.graph.saved_tensors_hooks(self._keep, lambda _: torch.empty(0))
        no_autocast = mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext())  # meta has none
        with self._following_modules(), _StandIns(self), self, torch.enable_grad(), keeping, no_autocast:
            loss_of(ids) if loss_of else model(input_ids=ids, labels=ids)
        for param in model.parameters():
            self.kept.pop(param.untyped_storage(), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense" and args[0].is_meta:
            return True if args[0].dtype == torch.bool else 0  # as when a model asks whether nothing is padded
        result = self._routed_evenly(name, args[0]) if args else None
        result = func(*args, **(kwargs or {})) if result is None else result
        if name == "topk":
            self.routed = result[1].numel()
            self.experts = args[0].shape[-1]
        inputs, outputs = _tensors(args), _tensors(result)
        is_view = func.is_view or name == "_unsafe_view" or "empty" in name
        moved = 0 if is_view else sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs + outputs)
        product = None
        if name in _PRODUCTS:
            inputs, columns = inputs[_PRODUCTS[name] :][:2], result.shape[-1]
            product = math.prod(result.shape[:-1]), inputs[0].shape[-1], columns
        self.calls.append(Call(self.stack, moved, sum(x.requires_grad for x in inputs), product))
        return result

    def _routed_evenly(self, name: str, x: Any) -> Tensor | None:
        """A loop over experts asks which of them have tokens, and then which tokens."""
        if name != "nonzero" or not self.experts:
            return None
        if x.shape in ((self.experts,), (self.experts + 1,)):  # one more may stand for those of other ranks
            return torch.arange(self.experts)[:, None]
        return x.new_empty(self.routed // self.experts, x.dim(), dtype=torch.int64)

    def _keep(self, tensor: Tensor) -> None:
        self.kept.setdefault(tensor.untyped_storage(), []).append(self.stack)

    @contextlib.contextmanager
    def _following_modules(self) -> Iterator[None]:
        from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            self.stack += (module,)
            self.inputs[module] = next((x.numel() for x in _tensors((args, kwargs))), 0)

        def leave(*_: Any) -> None:
            self.stack = self.stack[:-1]

        loss = CausalLoss(ForCausalLMLoss)
        losses = {name: loss for name, function in LOSS_MAPPING.items() if function is ForCausalLMLoss}
        with mock.patch.dict(LOSS_MAPPING, losses), contextlib.ExitStack() as hooks:
            for module in (*self.model.modules(), loss):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
            yield


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


class _OneKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, keeps_result: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs, *[result] * keeps_result)
        return result


class _StandIns(TorchFunctionMode):
    """For the functions that are one kernel on a GPU and many on the meta device, or that cannot run there."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, trace = kwargs or {}, self._trace
        if func is F.scaled_dot_product_attention:
            query, key, value, *_ = inputs = _tensors((args, kwargs))
            *batch, heads, rows, width = query.shape
            pairs = math.prod(query.shape[:-1]) * key.shape[-2] // (2 if kwargs.get("is_causal") else 1)
            trace.calls.append(Call(trace.stack, 0, 1, None, pairs * (width + value.shape[-1])))
            result = query.new_empty(*batch, rows, heads, value.shape[-1]).transpose(-2, -3)
            return _OneKernel.apply(result, True, *inputs)
        if func is F.rms_norm:
            trace.calls.append(Call(trace.stack, 2 * args[0].nbytes, 1))
            return _OneKernel.apply(torch.empty_like(args[0]), False, *_tensors((args, kwargs)))
        if func is Tensor.tolist and args[0].is_meta and args[0].shape == (trace.experts,):  # the tokens of each
            return [(trace.routed + index) // trace.experts for index in range(trace.experts)]
        return func(*args, **kwargs)
