"""The default choice of weights to cast, for a model and for a checkpoint alike.

Names, shapes and dtypes decide. Where there is a model, its modules add what names cannot tell.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxshard.formats.format import ROW_BLOCK
from mxshard.formats.recipe import INPUTS
from mxshard.policy.patterns import plain_name

_HEAD_ANYWHERE = re.compile(r".*lm_head.*|embed_out|unembed|lm_out")
# Inside a layer these words mean other things: BERT calls the second half of its MLP "output".
_HEAD_OF_A_MODEL = re.compile(r"heads?|output|output_layer|classifier|score|logits")
_EMBEDDING = re.compile(r"wte|wpe|shared|(.*_)?emb")
_TOKENS = r"^(embed(dings?)?|embed_tokens|(tok|token|word)_emb.*|wte)$"
_NORM = re.compile(r".*norm.*|ln(_.*|\d*)")
_LORA = re.compile(r"lora_?(a|b|up|down|embedding_a|embedding_b)", re.IGNORECASE)
# What PEFT puts between a module's name and its parameter, and what a parametrization puts around the parameter.
_ADAPTER_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_PARAMETRIZATION = re.compile(r"\bparametrizations\.([^.]+)\.original\d*$")
_FP32_MARKS = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"


class _Place(NamedTuple):
    """Where a weight is, once adapters and parametrizations are seen through."""

    path: list[str]  # the modules' names, and then the parameter's
    owners: list[Any]  # the module that holds the weight, and the wrappers around it; none in a checkpoint

    @property
    def leaf(self) -> str:
        return self.path[-1]

    @property
    def module_name(self) -> str:
        """A member of a list goes by the name of the list."""
        return next((part for part in reversed(self.path[:-1]) if not part.isdigit()), "")

    def is_in(self, *classes: type) -> bool:
        return any(isinstance(owner, classes) for owner in self.owners)

    def class_matches(self, pattern: str) -> bool:
        return any(re.search(pattern, type(owner).__name__) for owner in self.owners)

    def is_probably(self, pattern: re.Pattern[str]) -> bool:
        """A guess from the module's name, which does not hold for what is known to be a linear layer."""
        return bool(pattern.fullmatch(self.module_name.lower())) and not self.is_in(nn.Linear)


def unwrapped_path(name: str) -> list[str]:
    return _PARAMETRIZATION.sub(r"\1", _ADAPTER_PARTS.sub("", f".{plain_name(name)}"))[1:].split(".")


def why_it_cannot_be_cast(tensor: Tensor) -> str | None:
    if tensor.dim() < 2:
        return "not a matrix"
    if tensor.dtype not in INPUTS:
        return f"dtype {tensor.dtype}"
    return None if tensor.numel() else "empty"


class DefaultRule:
    """Says why a weight is left as it is.

    Args:
        names: Those of all the weights, since what lies beside a weight tells what it is.
        modules: A model's modules, by their plain names. A checkpoint has none.
    """

    def __init__(self, names: Iterable[str], modules: Mapping[str, nn.Module] | None = None) -> None:
        self._modules = modules or {}
        self._children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for path in map(unwrapped_path, [*names, *self._modules]):
            for depth, part in enumerate(path):
                self._children[tuple(path[:depth])].add(part)
        self._heads: set[int] = set()
        self._fp32_patterns: list[re.Pattern[str]] = []
        for name, module in self._modules.items():
            self._read_what_transformers_declares(name, module)

    def reason(self, names: Sequence[str], tensor: Tensor) -> str | None:
        """None if the weight is cast. A tied weight has several `names`, and a role under any of them counts."""
        for name in names:
            if role := self._role(self._place(name)):
                return role
        if obstacle := why_it_cannot_be_cast(tensor):
            return obstacle
        if min(tensor.shape[-2:]) < ROW_BLOCK:
            return f"tiny matrices: a side is under {ROW_BLOCK}"
        for name in names:
            place = self._place(name)
            if place.is_in(nn.modules.conv._ConvNd) or (tensor.dim() > 2 and "conv" in place.module_name):
                return "convolution"
            if self.keeps_in_fp32(name):
                return "transformers keeps it in FP32"
        return None

    def keeps_in_fp32(self, name: str) -> bool:
        """Whether one of transformers' modules around this tensor declares that it needs FP32."""
        return any(pattern.match(".".join(unwrapped_path(name))) for pattern in self._fp32_patterns)

    def _read_what_transformers_declares(self, name: str, module: Any) -> None:
        # Most modules lack this method, and some parts of a composite model have one that fails.
        with contextlib.suppress(AttributeError, NotImplementedError):
            if (head := module.get_output_embeddings()) is not None:
                self._heads.add(id(head))
        for mark in (mark for attribute in _FP32_MARKS for mark in getattr(module, attribute, None) or ()):
            inside = re.escape(f"{name}.".removeprefix("."))
            self._fp32_patterns.append(re.compile(rf"{inside}(.*\.)?{mark.replace('*', '.*')}(\.|$)"))

    def _place(self, name: str) -> _Place:
        path, parts = unwrapped_path(name), plain_name(name).split(".")
        owner_names = (".".join(parts[:length]) for length in range(len(path) - 1, len(parts)))
        return _Place(path, [self._modules[owner] for owner in owner_names if owner in self._modules])

    def _role(self, place: _Place) -> str | None:
        if any(map(_LORA.fullmatch, place.path)):
            return "LoRA adapter"
        if self._is_head(place):
            return "output head"
        named_embedding = "embed" in place.leaf or "embed" in place.module_name or place.is_probably(_EMBEDDING)
        if named_embedding or place.is_in(nn.Embedding, nn.EmbeddingBag):
            return "embedding"
        if place.class_matches("Norm") or place.is_probably(_NORM):
            return "norm"
        if "bias" in place.leaf or place.module_name.endswith("bias"):
            return "bias"
        if place.leaf == "A_log":
            return "state-space decay"
        return "router gate" if self._is_router(place) else None

    def _is_head(self, place: _Place) -> bool:
        if any(id(owner) in self._heads for owner in place.owners):
            return True
        modules = place.path[:-1]
        outside_layers = len(list(itertools.takewhile(lambda part: not part.isdigit(), modules)))
        for depth, part in enumerate(modules):
            if _HEAD_ANYWHERE.fullmatch(part):
                return True
            # A numbered module that has token embeddings of its own is a whole model, as in an ensemble.
            if _HEAD_OF_A_MODEL.fullmatch(part) and (depth < outside_layers or self._beside(place, depth, _TOKENS)):
                return True
        return bool(_HEAD_ANYWHERE.fullmatch(place.leaf))

    def _is_router(self, place: _Place) -> bool:
        if place.class_matches("Router|Gate$") or any("router" in part for part in place.path):
            return True
        if place.module_name == "shared_expert_gate" or place.path[-3:-1] == ["gate", "wg"]:
            return True
        # "gate" also names one half of a gated MLP. A router has experts beside it.
        for depth in range(len(place.path))[-2:]:
            if place.path[depth] in ("gate", "wg") and self._beside(place, depth, "expert"):
                return True
        # A checkpoint may hold a router without its experts, so there a gate must show that it is part of an MLP.
        if not place.owners and place.path[-2:] == ["gate", "weight"]:
            return not self._beside(place, len(place.path) - 2, "^(up|down)")
        return False

    def _beside(self, place: _Place, depth: int, pattern: str) -> bool:
        """Whether the module that holds `place.path[depth]` also holds something whose name has `pattern` in it."""
        return any(re.search(pattern, name) for name in self._children[tuple(place.path[:depth])])
