"""Runs a decoder layer that has been recognized: its two nodes, and its own code for all that they leave out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.compute.arguments import context_of, result_dtype
from mxshard.compute.decoders.attention import ANGLES
from mxshard.compute.decoders.forms import LayerForm
from mxshard.compute.decoders.linears import LinearForm
from mxshard.compute.decoders.nodes import AfterMixer, BeforeMixer, Steps
from mxshard.compute.decoders.preparing import ABSENT, places_in_nodes, prepare_steps
from mxshard.compute.expressions import Evaluation
from mxshard.compute.reading import INPUT, Unreadable
from mxshard.formats.recipe import INPUTS

# `Function.apply` first does in Python what `torch.func` needs, which the caller has ruled out.
_before_mixer = super(torch.autograd.Function, BeforeMixer).apply  # type: ignore[misc]
_after_mixer = super(torch.autograd.Function, AfterMixer).apply  # type: ignore[misc]


class FusedLayer:
    """`fewest_tokens` tells from how many tokens some layers are one product in FP8, of the kind `gemms`."""

    def __init__(
        self,
        form: LayerForm,
        fewest_tokens: Callable[[Sequence[LinearForm]], float],
        gemms: str | None,
        decodes_fp16: bool,
    ) -> None:
        self.form = form
        self._gemms = gemms
        self._decodes_fp16 = decodes_fp16
        before, after = places_in_nodes(form)
        self._places = before + after
        self._count_before = len(before)
        self._fewest_tokens = [fewest_tokens(layers) for layers in form.products()]
        # By which products are in FP8. An entry keeps the parameters, so that no others take their ids.
        self._prepared: dict[tuple[bool, ...], tuple[Any, Any, Any]] = {}

    def prepare(self, x: Tensor) -> tuple[Steps, list[Any]] | str:
        """The steps and the parameters of a call, or why the nodes cannot take it."""
        params = [module._parameters.get(name, ABSENT) for module, name in self._places]
        tokens = x.shape[0] * x.shape[1]
        in_fp8 = tuple([tokens >= fewest for fewest in self._fewest_tokens])
        with torch._C.DisableTorchFunctionSubclass():
            if (context := context_of(x, *params)) is not None:
                context += [each if each is None else (each.requires_grad, each.shape) for each in params]
            prepared_for, steps, _ = self._prepared.get(in_fp8, (None, None, None))
            if context is None or context != prepared_for:
                steps = self._steps(x, params, in_fp8)
                still_valid = {key: each for key, each in self._prepared.items() if each[0] == context}
                self._prepared = still_valid | {in_fp8: (context, steps, params)}
        return steps if type(steps) is str else (steps, params)

    def _steps(self, x: Tensor, params: list[Any], in_fp8: Sequence[bool]) -> Steps | str:
        is_decoded = self._decodes_fp16 and result_dtype(x, x.dtype) == torch.float16
        gemms = [self._gemms if pays and not is_decoded else None for pays in in_fp8]
        try:
            return prepare_steps(self.form, x, dict(zip(self._places, params, strict=True)), gemms)
        except Unreadable as error:
            return f"it has {error}"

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


def _can_be_added(mixed: Any, x: Tensor) -> bool:
    is_alike = type(mixed) is Tensor and mixed.shape == x.shape and mixed.device == x.device
    return is_alike and mixed.dtype in INPUTS and torch.promote_types(mixed.dtype, x.dtype) == x.dtype
