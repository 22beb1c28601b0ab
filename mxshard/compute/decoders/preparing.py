"""Checks a recognized layer's parameters against its input, and prepares the steps of its nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxshard.compute.arguments import can_read, result_dtype
from mxshard.compute.decoders.forms import LayerForm
from mxshard.compute.decoders.linears import LinearForm
from mxshard.compute.decoders.nodes import Entry, Exit, Steps
from mxshard.compute.decoders.norms import NormForm
from mxshard.compute.decoders.projections import Place, Projection, places_of
from mxshard.compute.generating import cast_at
from mxshard.compute.reading import Unreadable
from mxshard.formats.layers import Norm
from mxshard.formats.recipe import INPUTS
from mxshard.weights.byte_backed import ByteBacked

_WIDEST = 32768  # a kernel holds a whole token in registers
_OTHER_DTYPE = "norms or products of another dtype than its input"
_UNFIT_NORMS = "norms that do not fit its input"

# Stands for what a module does not keep among its parameters, such as a bias that is parametrized.
ABSENT = torch.empty(0, device="meta")
_NO_NORM = nn.Module()
_NO_NORM.register_parameter("weight", None)


class _Norms(NamedTuple):
    """Those inside the nodes, in the order of their arguments."""

    before_mixer: NormForm | None
    q: NormForm | None
    k: NormForm | None
    after_mixer: NormForm | None
    before_mlp: NormForm | None
    after_mlp: NormForm | None


def _norms_of(form: LayerForm) -> _Norms:
    of_heads = (form.attention.q_norm, form.attention.k_norm) if form.attention else (None, None)
    after_mlp = form.second.post if form.mlp else None
    return _Norms(form.first.pre, *of_heads, form.first.post, form.second.pre, after_mlp)


def _place_of(norm: NormForm | None) -> Place:
    return (_NO_NORM, "weight") if norm is None else (norm.module, norm.weight_name)


def places_in_nodes(form: LayerForm) -> tuple[list[Place], list[Place]]:
    """Where the parameters of the first node are, and those of the second."""
    norms = [*map(_place_of, _norms_of(form))]
    products = [places_of(layers) for layers in form.products()]
    of_qkv = products.pop(0) if form.attention else []
    return norms[:3] + of_qkv, norms[3:] + [place for places in products for place in places]


def prepare_steps(form: LayerForm, x: Tensor, params: Mapping[Place, Any], gemms: Sequence[str | None]) -> Steps:
    """`gemms` has the kind of FP8 GEMM for each product, or None. Raises `Unreadable` if the nodes do not fit."""
    _check_parameters([each for each in params.values() if each is not None], x)
    norms = _norms_of(form)
    _check_widths(form, norms, x.shape[2])
    dtypes = {name: _dtype_after(norm, params[_place_of(norm)], x.dtype) for name, norm in norms._asdict().items()}
    projections = [_projection(layers, x, params, kind) for layers, kind in zip(form.products(), gemms, strict=True)]
    _check_dtypes(form, dtypes, x)
    qkv, outer = projections[:2] if form.attention else (None, None)
    inner, down = projections[-2:] if form.mlp else (None, None)
    return Steps(
        mixer_entry=Entry(_numbers(norms.before_mixer), qkv, dtypes["before_mixer"]),
        heads=form.attention.heads if form.attention else None,
        mixer_exit=Exit(outer, _numbers(norms.after_mixer), form.first.factor),
        mlp_entry=Entry(_numbers(norms.before_mlp), inner, dtypes["before_mlp"]),
        gate=form.mlp.gate if form.mlp else None,
        mlp_exit=Exit(down, _numbers(norms.after_mlp), form.second.factor),
    )


def _numbers(norm: NormForm | None) -> Norm | None:
    return None if norm is None else norm.numbers


def _check_parameters(params: list[Tensor], x: Tensor) -> None:
    for each in params:
        if each is ABSENT:
            raise Unreadable("a weight or a bias that is not a parameter")
        if not isinstance(each, ByteBacked) and type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Unreadable(f"a {type(each).__name__} as a parameter")
        if each.device != x.device or each.dtype not in INPUTS:
            raise Unreadable(f"a parameter in {each.dtype} on {each.device}")


def _check_widths(form: LayerForm, norms: _Norms, width: int) -> None:
    of_the_stream = norms.before_mixer, norms.after_mixer, norms.before_mlp, norms.after_mlp
    if width > _WIDEST or any(norm and norm.width != width for norm in of_the_stream):
        raise Unreadable(_UNFIT_NORMS)
    for body in (form.attention, form.mlp):
        if body and {body.inner[0].base.in_features, body.outer.base.out_features} != {width}:
            raise Unreadable("layers that do not fit its input")


def _dtype_after(norm: NormForm | None, weight: Any, dtype: torch.dtype) -> torch.dtype:
    if norm is None:
        return dtype
    if weight is None or weight.shape != (norm.width,) or not weight.is_contiguous():
        raise Unreadable(_UNFIT_NORMS)
    return norm.result_dtype(dtype, weight.dtype)


def _check_dtypes(form: LayerForm, after_norms: Mapping[str, torch.dtype], x: Tensor) -> None:
    """The products must be given what torch's own would take, and each sum must keep the dtype of the stream."""
    of_products = result_dtype(x, x.dtype)
    multiplied = ["before_mixer", "q", "k"] if form.attention else []
    if form.mlp:
        multiplied.append("before_mlp")
    if any(result_dtype(x, after_norms[name]) != of_products for name in multiplied):
        raise Unreadable(_OTHER_DTYPE)
    for added in (of_products, after_norms["after_mixer"], after_norms["after_mlp"]):
        if torch.promote_types(added, x.dtype) != x.dtype:
            raise Unreadable(_OTHER_DTYPE)


def _projection(layers: Sequence[LinearForm], x: Tensor, params: Mapping[Place, Any], gemms: str | None) -> Projection:
    dtype = result_dtype(x, x.dtype)
    places = places_of(layers)
    own = [params[place] for place in places]
    first_adapter = 2 * len(layers)
    # PEFT converts an input to the dtype of its adapter, but torch does not to that of a weight or a bias.
    if any(each is not None and result_dtype(x, each.dtype) != dtype for each in own[:first_adapter]):
        raise Unreadable("weights of another dtype than its input")
    if any(cast_at(*place) or isinstance(params[place], ByteBacked) for place in places[first_adapter:]):
        raise Unreadable("adapters that are cast")
    if gemms and not can_read(x, *own[: len(layers)]):
        raise Unreadable("weights that an FP8 product cannot read")
    return Projection(layers, own, x.new_empty(0, layers[0].base.in_features, dtype=dtype), gemms)
