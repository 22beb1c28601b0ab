"""ZeroOptimizer's stored format, version 1. It says nothing of buckets or ranks, so it loads at any world size.

    version        1
    model          the model's state dict, with the FP32 masters in place of the parameters
    states         for each trained parameter's name: the optimizer's state, each tensor in the parameter's shape
    started        for each such name: False if the parameter has not had a step, and its state is a placeholder
    param_groups   a tuple of the groups' options, with names in place of the parameters

`states` is not torch's `state` on purpose: `get_state_dict` keeps only that key, and would drop the masters unnoticed.

A rank lists only the parameters that it holds a piece of.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mxshard.training.selection import plain_name
from mxshard.zero.buckets import Slot
from mxshard.zero.flat_slice import FlatSlice

VERSION = 1

Groups = Sequence[dict[str, Any]]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class CheckpointState:
    """Moves masters, buffers and the state of `inner`, which steps on the masters, to and from a state dict."""

    def __init__(
        self, model: nn.Module, slots: Sequence[Slot], inner: Optimizer, trial_step: Callable[[Groups], Optimizer]
    ) -> None:
        """`trial_step` steps an optimizer like `inner` on a parameter of two elements in each group."""
        self._model, self._inner, self._trial_step = model, inner, trial_step
        self._slots = {id(slot.param): slot for slot in slots}
        by_master = {id(slot.master): slot for slot in slots}
        self._members = [[by_master[id(master)] for master in group["params"]] for group in inner.param_groups]

    def _stepped(self, groups: Groups) -> list[tuple[Slot, dict[str, Any]]]:
        """Each slot of this rank, with an example of its state. That depends on options, which schedulers change."""
        trial = self._trial_step(groups)
        examples = [trial.state[group["params"][0]] for group in trial.param_groups]
        return [(slot, example) for slots, example in zip(self._members, examples, strict=True) for slot in slots]

    def entries(self) -> dict[str, Slot | Any]:
        """The model's state dict, with slots in place of the parameters that have masters."""
        state = self._model.state_dict(keep_vars=True)
        return {plain_name(key): self._slots.get(id(value), value) for key, value in state.items()}

    def save(self, groups: Groups) -> dict[str, Any]:
        model = {}
        for key, entry in self.entries().items():
            if not isinstance(entry, Slot):
                model[key] = entry.detach() if isinstance(entry, Tensor) else entry
            elif len(entry.master):
                model[key] = FlatSlice(entry.master, entry.param.shape, entry.start)
        # Loading fills the tensors of a new optimizer's state dict, so those must exist before its first step.
        stepped = self._stepped(groups)
        state = {
            slot.name: {
                key: _stored(slot, self._inner.state.get(slot.master, {}).get(key), example)
                for key, example in blank.items()
            }
            for slot, blank in stepped
            if blank
        }
        started = {slot.name: bool(self._inner.state.get(slot.master)) for slot, _ in stepped}
        options = tuple(options_of(group) | {"params": self._names(group)} for group in groups)
        return {"version": VERSION, "model": model, "states": state, "started": started, "param_groups": options}

    def check(self, stored: Mapping[str, Any], groups: Groups) -> None:
        if stored.get("version") != VERSION:
            raise ValueError(
                f"state_dict has version {stored.get('version')}, and this mxshard reads version {VERSION}. Upgrade "
                "mxshard; or, for a model's own state dict, use load_full_state_dict."
            )
        if [group["params"] for group in stored["param_groups"]] != [self._names(group) for group in groups]:
            raise ValueError("state_dict has other parameter groups; build the optimizer as it was when it was saved")
        pieces = [
            (key, slot, stored["model"].get(key)) for key, slot in self.entries().items() if isinstance(slot, Slot)
        ]
        for slot, blank in self._stepped(stored["param_groups"]):
            state = stored["states"].get(slot.name, {})
            if state.keys() != blank.keys():
                raise ValueError(f"state_dict has state {list(state)} for {slot.name}, not {list(blank)}. {_SAME}")
            pieces += [(slot.name, slot, state[key]) for key, example in blank.items() if _elementwise(example)]
        for key, slot, piece in pieces:
            expected = slot.param.shape, slot.start, len(slot.master)
            if len(slot.master) and not (
                isinstance(piece, FlatSlice) and (piece.shape, piece.start, len(piece.flat)) == expected
            ):
                raise ValueError(f"state_dict lacks this rank's piece of {key}. {_SAME}")

    def with_ties(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` under plain names, and under all names of a tied weight, of which safetensors keeps one."""
        values = {plain_name(key): value for key, value in values.items()}
        slots = {key: entry.name for key, entry in self.entries().items() if isinstance(entry, Slot)}
        given = {name: values[key] for key, name in slots.items() if key in values}
        return {key: given[name] for key, name in slots.items() if name in given} | values

    def check_model(self, values: Mapping[str, Any]) -> None:
        for key, entry in self.entries().items():
            if key not in values:
                raise ValueError(f"state_dict has no {key}; pass the state dict of the same model")
            shape = getattr(entry.param if isinstance(entry, Slot) else entry, "shape", None)
            if (found := getattr(values[key], "shape", None)) != shape:
                raise ValueError(f"{key} has shape {found} in state_dict and {shape} in the model; they must agree")

    @torch.no_grad()
    def load(self, stored: Mapping[str, Any], groups: Groups) -> None:
        self.load_model(stored["model"])
        for group, options in zip(groups, stored["param_groups"], strict=True):
            group.update(options_of(options))
        for slot, blank in self._stepped(stored["param_groups"]):
            live = self._inner.state.pop(slot.master, {})
            if blank and stored["started"][slot.name]:
                values = stored["states"][slot.name]
                self._inner.state[slot.master] = {
                    key: _restored(values[key], live.get(key), blank[key]) for key in blank
                }

    @torch.no_grad()
    def load_model(self, values: Mapping[str, Any]) -> None:
        others = {}
        for key, (name, entry) in zip(self._model.state_dict(), self.entries().items(), strict=True):
            if not isinstance(entry, Slot):
                others[key] = values[name]
            elif len(entry.master):
                entry.master.copy_(
                    value.flat if isinstance(value := values[name], FlatSlice) else entry.piece_of(value)
                )
        self._model.load_state_dict(others, strict=False)

    def _names(self, group: dict[str, Any]) -> list[str]:
        return [self._slots[id(param)].name for param in group["params"] if id(param) in self._slots]


_SAME = "Build the same model, optimizer and scheduler first; at another world size, use torch.distributed.checkpoint."


def _elementwise(example: Any) -> bool:
    return isinstance(example, Tensor) and example.shape == (2,)


def _stored(slot: Slot, live: Any, example: Any) -> Any:
    if _elementwise(example):
        flat = example.new_zeros(len(slot.master)) if live is None else live
        return FlatSlice(flat, slot.param.shape, slot.start)
    return copy.deepcopy(example if live is None else live)


def _restored(value: Any, live: Any, example: Any) -> Any:
    if isinstance(value, FlatSlice):
        return value.flat if value.flat is live else value.flat.to(example, copy=True)
    return value.to(example, copy=True) if isinstance(value, Tensor) else value
