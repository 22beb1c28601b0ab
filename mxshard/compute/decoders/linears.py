"""Recognizes a linear layer, alone or with PEFT's plain LoRA around it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from mxshard.compute.layers import has_torchs_forward
from mxshard.compute.reading import Reading, Unreadable

_PEFT_LORA = "peft.tuners.lora.layer"


class Adapter(NamedTuple):
    """Adds up(down(dropout(x))) * scaling."""

    down: nn.Module
    up: nn.Module
    scaling: float
    dropout: float


class LinearForm(NamedTuple):
    base: nn.Linear
    adapter: Adapter | None


def looks_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or "base_layer" in module._modules


def read_linear(module: Any, reading: Reading) -> LinearForm:
    """Adds what the answer rests on to `reading`. Raises `Unreadable` for any other layer."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != (_PEFT_LORA, "Linear"):
        return LinearForm(_plain(module, reading), None)
    reading.skip(module)
    if getattr(kind.forward, "__globals__", {}).get("__name__") != _PEFT_LORA:
        raise Unreadable("a LoRA layer with a patched forward")
    children = reading.rely_on(module, "_modules")
    base = _plain(children["base_layer"], reading)
    is_disabled, is_merged = (reading.rely_on(module, name) for name in ("_disable_adapters", "merged_adapters"))
    if is_disabled and is_merged:
        raise Unreadable("a merged adapter that is disabled")
    if is_merged:
        return LinearForm(base, None)
    reading.rely_on(module, "_active_adapter")
    downs, ups, dropouts = (
        reading.rely_on(children[name], "_modules") for name in ("lora_A", "lora_B", "lora_dropout")
    )
    active = [name for name in module.active_adapters if name in downs]
    if not active:
        return LinearForm(base, None)
    name, *others = active
    variants = reading.rely_on(module, "lora_variant")
    if others or type(variants) is not dict or name in variants:
        raise Unreadable("several active adapters" if others else "a variant of LoRA")
    scaling = reading.rely_on(module, "scaling")[name]
    if type(scaling) not in (int, float) or downs[name].bias is not None or ups[name].bias is not None:
        raise Unreadable("an adapter with a bias or a learned scale")
    down, up = _plain(downs[name], reading), _plain(ups[name], reading)
    adapter = Adapter(down, up, scaling, _probability(dropouts[name], reading))
    # A disabled adapter is checked too: its base is then the reference of a policy, and must round like that.
    return LinearForm(base, None if is_disabled else adapter)


def _plain(module: nn.Module, reading: Reading) -> Any:
    reading.skip(module)
    # A forward that an instance was given is an obstacle of each call, and so no matter here.
    if not has_torchs_forward(module) or "weight" not in module._parameters:
        raise Unreadable(f"a {type(module).__name__} in place of an nn.Linear")
    return module


def _probability(dropout: nn.Module, reading: Reading) -> float:
    reading.skip(dropout)
    if type(dropout) is nn.Identity:
        return 0.0
    if type(dropout) is not nn.Dropout or reading.rely_on(dropout, "inplace"):
        raise Unreadable(f"a {type(dropout).__name__} in place of an nn.Dropout")
    return reading.rely_on(dropout, "p") if reading.rely_on(dropout, "training") else 0.0
