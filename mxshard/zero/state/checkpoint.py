"""ZeroOptimizer's stored format, version 1. It says nothing of buckets or ranks, so it loads at any world size.

    version        1
    model          the model's state dict, with the FP32 masters in place of the parameters; for a weight that is held
                   as bytes, its decoded values in FP32
    states         for each trained parameter's name: the optimizer's state, each tensor in the parameter's shape
    started        for each such name: False if the parameter has not had a step, and its state is a placeholder
    param_groups   a tuple of the groups' options, with names in place of the parameters

`states` is not torch's `state` on purpose: `get_state_dict` keeps only that key, and would drop the masters unnoticed.

A rank lists only the parameters that it holds a piece of. If hooks keep a parameter out of the model's state dict,
`model` has the names of the parameters and buffers themselves.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mxshard.runtime.agreement import agree
from mxshard.zero.buckets import Slot
from mxshard.zero.state.flat_slice import FlatSlice
from mxshard.zero.state.model_state import ModelState
from mxshard.zero.state.recut import recut

VERSION = 1

Groups = Sequence[dict[str, Any]]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class CheckpointState:
    """Moves masters, buffers and the state of `inner`, which steps on the masters, to and from a state dict."""

    def __init__(
        self, model: ModelState, inner: Optimizer, trial_step: Callable[[Groups], Optimizer], device: torch.device
    ) -> None:
        """`trial_step` steps an optimizer like `inner` on a parameter of two elements in each group."""
        self._model = model
        self._inner = inner
        self._trial_step = trial_step
        self._comm, self._device = model.comm, device
        by_master = {id(slot.master): slot for slot in model.slots.values()}
        self._members = [[by_master[id(master)] for master in group["params"]] for group in inner.param_groups]

    def _stepped(self, groups: Groups) -> list[tuple[Slot, dict[str, Any]]]:
        """Each slot of this rank, with an example of its state. That depends on options, which schedulers change."""
        trial = self._trial_step(groups)
        examples = [trial.state[group["params"][0]] for group in trial.param_groups]
        return [(slot, example) for slots, example in zip(self._members, examples, strict=True) for slot in slots]

    def save(self, groups: Groups) -> dict[str, Any]:
        self._model.handle.follow_left_out()
        model = {}
        for key, entry in self._model.entries().items():
            if not isinstance(entry, Slot):
                model[key] = entry.detach() if isinstance(entry, Tensor) else entry
            elif len(entry.master):
                model[key] = FlatSlice(self._model.piece(entry), entry.shape, entry.start)
        # Loading fills the tensors of a new optimizer's state dict, so those must exist before its first step.
        state, started = {}, {}
        for slot, blank in self._stepped(groups):
            live = self._inner.state.get(slot.master, {})
            started[slot.name] = bool(live)
            if blank:
                state[slot.name] = {key: _stored(slot, live.get(key), example) for key, example in blank.items()}
        options = tuple(options_of(group) | {"params": self._names(group)} for group in groups)
        return {"version": VERSION, "model": model, "states": state, "started": started, "param_groups": options}

    def _check_header(self, stored: Mapping[str, Any], groups: Groups) -> None:
        if not isinstance(stored, Mapping):
            raise TypeError(f"state_dict must be a dict, as state_dict() returns; got {type(stored).__name__}")
        if "version" not in stored:
            raise ValueError(
                "state_dict has no version, so it is not from a ZeroOptimizer's state_dict(). For a model's own state "
                "dict, use load_full_state_dict; the state of a plain torch optimizer cannot be loaded."
            )
        if stored["version"] != VERSION:
            raise ValueError(
                f"state_dict has version {stored['version']}, and this mxshard reads version {VERSION}; upgrade mxshard"
            )
        for key in ("model", "states", "started", "param_groups"):
            if key not in stored:
                raise ValueError(f"state_dict has no {key}; pass all that state_dict() returned")
        if [group["params"] for group in stored["param_groups"]] != [self._names(group) for group in groups]:
            raise ValueError("state_dict has other parameter groups; build the optimizer as it was when it was saved")

    def _check_contents(self, stored: Mapping[str, Any]) -> None:
        slots = self._model.slots_by_key()
        pieces = [(key, slot, stored["model"].get(key)) for key, slot in slots.items()]
        for slot, blank in self._stepped(stored["param_groups"]):
            state = stored["states"].get(slot.name, {})
            if state.keys() != blank.keys():
                raise ValueError(f"state_dict has state {list(state)} for {slot.name}, not {list(blank)}. {_SAME}")
            if blank and slot.name not in stored["started"]:
                raise ValueError(f"state_dict does not say whether {slot.name} has had a step. {_SAME}")
            pieces += [(slot.name, slot, state[key]) for key, example in blank.items() if _elementwise(example)]
        for key, slot, piece in pieces:
            if not _fits(slot, piece):
                raise ValueError(f"state_dict lacks this rank's piece of {key}. {_SAME}")
        self._model.check(stored["model"], optional=[key for key, slot in slots.items() if not len(slot.master)])

    @torch.no_grad()
    def load(self, stored: Mapping[str, Any], groups: Groups) -> None:
        """Collective. Nothing changes unless every rank can load everything."""

        def holds_our_pieces() -> bool:
            self._check_header(stored, groups)
            return all(_fits(slot, stored["model"].get(key)) for key, slot in self._model.slots_by_key().items())

        if not all(self._comm.share(agree(self._comm, holds_our_pieces, device=self._device), self._device)):
            stored = recut(stored, self._model.slots_by_key(), self._comm, self._device)
        agree(self._comm, lambda: self._check_contents(stored), device=self._device)
        self._model.load(stored["model"])
        for group, options in zip(groups, stored["param_groups"], strict=True):
            group.update(options_of(options))
        for slot, blank in self._stepped(stored["param_groups"]):
            live = self._inner.state.pop(slot.master, {})
            if blank and stored["started"][slot.name]:
                values = stored["states"][slot.name]
                self._inner.state[slot.master] = {
                    key: _restored(slot, values[key], live.get(key), blank[key]) for key in blank
                }

    def _names(self, group: dict[str, Any]) -> list[str]:
        return [self._model.slots[id(param)].name for param in group["params"] if id(param) in self._model.slots]


_SAME = "Build the same model, optimizer and scheduler first; at another world size, use torch.distributed.checkpoint."


def _fits(slot: Slot, value: Any) -> bool:
    """Whether `value` holds this rank's piece of the slot: exactly that, or the whole tensor."""
    if not len(slot.master):
        return True
    if isinstance(value, FlatSlice):
        return value.holds_the_same_range(FlatSlice(slot.master, slot.shape, slot.start))
    return isinstance(value, Tensor) and value.shape == slot.shape


def _elementwise(example: Any) -> bool:
    return isinstance(example, Tensor) and example.shape == (2,)


def _stored(slot: Slot, live: Any, example: Any) -> Any:
    if _elementwise(example):
        flat = example.new_zeros(len(slot.master)) if live is None else live
        return FlatSlice(flat, slot.shape, slot.start)
    return copy.deepcopy(example if live is None else live)


def _restored(slot: Slot, value: Any, live: Any, example: Any) -> Any:
    if isinstance(value, FlatSlice):
        return value.flat if value.flat is live else value.flat.to(example, copy=True)
    if _elementwise(example):
        value = slot.piece_of(value)
    return value.to(example, copy=True) if isinstance(value, Tensor) else value
