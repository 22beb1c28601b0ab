"""Runs a decoder layer that has been recognized: its two nodes, and its own code for all that they leave out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.compute.arguments import can_read, context_of, result_dtype
from mxshard.compute.decoders.attention import ANGLES
from mxshard.compute.decoders.forms import LayerForm
from mxshard.compute.decoders.linears import LinearForm
from mxshard.compute.decoders.nodes import AfterMixer, BeforeMixer, Entry, Exit, Steps
from mxshard.compute.decoders.norms import NormForm
from mxshard.compute.decoders.projections import Place, Projection, places_of
from mxshard.compute.expressions import Evaluation
from mxshard.compute.reading import INPUT, Unreadable
from mxshard.formats.recipe import INPUTS
from mxshard.weights.byte_backed import ByteBacked

_WIDEST = 32768  # a kernel holds a whole token in registers
_NOWHERE: Place = nn.Identity(), ""
# `Function.apply` first does in Python what `torch.func` needs, which the caller has ruled out.
_before_mixer = super(torch.autograd.Function, BeforeMixer).apply  # type: ignore[misc]
_after_mixer = super(torch.autograd.Function, AfterMixer).apply  # type: ignore[misc]


def _place_of(norm: NormForm | None) -> Place:
    return _NOWHERE if norm is None else (norm.module, norm.weight_name)


class FusedLayer:
    """`fewest_tokens` tells from how many tokens some layers are one product in FP8, of the kind `gemms`."""

    def __init__(
        self,
        form: LayerForm,
        fewest_tokens: Callable[[Sequence[LinearForm]], float],
        gemms: str | None,
        decodes_fp16: bool,
    ) -> None:
        self.form, self._gemms, self._decodes_fp16 = form, gemms, decodes_fp16
        first, second, attention, mlp = form.first, form.second, form.attention, form.mlp
        of_heads = (attention.q_norm, attention.k_norm) if attention else (None, None)
        self._norms = first.pre, *of_heads, first.post, second.pre, second.post if mlp else None
        norms, products = [*map(_place_of, self._norms)], [places_of(layers) for layers in form.products()]
        before = norms[:3] + (products.pop(0) if attention else [])
        self._places = before + norms[3:] + [place for places in products for place in places]
        self._count_before = len(before)
        self._fewest_tokens = [fewest_tokens(layers) for layers in form.products()]
        self._context: Any = None
        self._prepared: Any = None

    def prepare(self, x: Tensor) -> tuple[Steps, list[Any]] | str:
        """The steps and the parameters of a call, or why the nodes cannot take it."""
        params = [module._parameters.get(name) for module, name in self._places]
        tokens = x.shape[0] * x.shape[1]
        with torch._C.DisableTorchFunctionSubclass():
            if (context := context_of(x, *params)) is not None:
                context += [each if each is None else (each.requires_grad, each.shape) for each in params]
                context += [tokens >= fewest for fewest in self._fewest_tokens]
        if context is None or context != self._context:
            try:
                steps: Steps | str = self._steps(x, params, tokens)
            except Unreadable as error:
                steps = f"it has {error}"
            self._context, self._prepared = context, (steps, params)  # kept, so that no others take their identities
        return self._prepared[0] if type(self._prepared[0]) is str else self._prepared

    def run(self, steps: Steps, params: list[Any], x: Tensor, arguments: dict[Any, Any], layer: nn.Module) -> Any:
        first, second, attention = self.form.first, self.form.second, self.form.attention
        before, after = params[: self._count_before], params[self._count_before :]
        known = {id(INPUT): x}
        if attention is not None:
            x, *heads = _before_mixer(steps, x, *arguments[ANGLES], *before)
            known.update(zip(map(id, attention.qkv), heads, strict=True))
            mixed = Evaluation(arguments, known, attention.module)(attention.attended)
            expected = *x.shape[:2], attention.outer.base.in_features
            if mixed.shape != expected:
                raise RuntimeError(f"attention gave the shape {tuple(mixed.shape)}, where {expected} is needed")
        else:
            if first.pre is not None:
                x, known[id(first.normed)] = _before_mixer(steps, x, None, None, *before)
            mixed = Evaluation(arguments, known, layer)(first.delta)
            if not _can_be_added(mixed, x):
                return Evaluation(arguments, known, layer)(second.result)
        result = _after_mixer(steps, torch.is_grad_enabled(), x, mixed, *after)
        if steps.gate is not None:
            return result
        known[id(second.normed)], known[id(first.result)] = result[1], result[0]
        return Evaluation(arguments, known, layer)(second.result)

    def _steps(self, x: Tensor, params: list[Any], tokens: int) -> Steps:
        form, dtype, width = self.form, result_dtype(x, x.dtype), x.shape[2]
        norm_weights = params[:3] + params[self._count_before : self._count_before + 3]
        others = params[3 : self._count_before] + params[self._count_before + 3 :]
        _check_parameters([each for each in params if each is not None], x)
        if any(result_dtype(x, each.dtype) != dtype for each in self._of_bases(others)):
            raise Unreadable("weights of another dtype than its input")
        dtypes = [self._dtype_of(*pair, x.dtype) for pair in zip(self._norms, norm_weights, strict=True)]
        first_pre, _, _, first_post, second_pre, second_post = self._norms
        if width > _WIDEST or any(
            norm and norm.width != width for norm in (first_pre, first_post, second_pre, second_post)
        ):
            raise Unreadable("norms that do not fit its input")
        # The products must be given what torch's own would take, and each sum must keep the dtype of the stream.
        given = [*dtypes[:3]] * bool(form.attention) + [dtypes[4]] * bool(form.mlp)
        added = dtype, dtypes[3], dtypes[5]
        if any(result_dtype(x, each) != dtype for each in given) or any(
            torch.promote_types(each, x.dtype) != x.dtype for each in added
        ):
            raise Unreadable("norms or products of another dtype than its input")
        projections = []
        is_decoded = self._decodes_fp16 and dtype == torch.float16
        for layers, fewest in zip(form.products(), self._fewest_tokens, strict=True):
            count, like = len(places_of(layers)), x.new_empty(0, layers[0].base.in_features, dtype=dtype)
            gemms = self._gemms if tokens >= fewest and not is_decoded else None
            if gemms and not can_read(x, *others[: len(layers)]):
                raise Unreadable("weights that an FP8 product cannot read")
            projections.append(Projection(layers, others[:count], like, gemms))
            del others[:count]
        qkv, outer = projections[:2] if form.attention else (None, None)
        inner, down = projections[-2:] if form.mlp else (None, None)
        for body in (form.attention, form.mlp):
            if body and {body.inner[0].base.in_features, body.outer.base.out_features} != {width}:
                raise Unreadable("layers that do not fit its input")
        return Steps(
            Entry(first_pre and first_pre.numbers, qkv, dtypes[0]),
            form.attention and form.attention.heads,
            Exit(outer, first_post and first_post.numbers, form.first.factor),
            Entry(second_pre and second_pre.numbers, inner, dtypes[4]),
            form.mlp and form.mlp.gate,
            Exit(down, second_post and second_post.numbers, form.second.factor),
        )

    def _of_bases(self, params: list[Any]) -> list[Tensor]:
        """PEFT converts an input to the dtype of its adapter, but torch does not to that of a weight or a bias."""
        bases = {layer.base for layers in self.form.products() for layer in layers}
        places = [place for layers in self.form.products() for place in places_of(layers)]
        return [each for each, (module, _) in zip(params, places, strict=True) if each is not None and module in bases]

    @staticmethod
    def _dtype_of(norm: NormForm | None, weight: Any, dtype: torch.dtype) -> torch.dtype:
        if norm is None:
            return dtype
        if weight is None or weight.shape != (norm.width,) or not weight.is_contiguous():
            raise Unreadable("norms that do not fit its input")
        return norm.result_dtype(dtype, weight.dtype)


def _check_parameters(params: list[Tensor], x: Tensor) -> None:
    for each in params:
        if not isinstance(each, ByteBacked) and type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Unreadable(f"a {type(each).__name__} as a parameter")
        if each.device != x.device or each.dtype not in INPUTS:
            raise Unreadable(f"a parameter in {each.dtype} on {each.device}")


def _can_be_added(mixed: Any, x: Tensor) -> bool:
    is_alike = type(mixed) is Tensor and mixed.shape == x.shape and mixed.device == x.device
    return is_alike and mixed.dtype in INPUTS and torch.promote_types(mixed.dtype, x.dtype) == x.dtype
