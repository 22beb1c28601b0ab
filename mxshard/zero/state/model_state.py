"""The model's part of a checkpoint: its masters, buffers and extra state.

Most models list every parameter itself in `state_dict(keep_vars=True)`, and that gives the keys. A hook may list a
copy or a part instead, which would be made from the decoded weight. The keys then come from the modules themselves.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxshard.core.held_bytes import become, cast_together
from mxshard.core.plan import Plan
from mxshard.policy.patterns import plain_name
from mxshard.tensors.planes import Plane
from mxshard.weights.byte_backed import ByteBacked
from mxshard.zero.buckets import Bucket, Slot
from mxshard.zero.handle import ZeroHandle
from mxshard.zero.state.flat_slice import FlatSlice

_SAME_MODEL = "pass the state dict of the same model"


class _Place(NamedTuple):
    """Where a module keeps one entry. Extra state has no table."""

    module: nn.Module
    table: dict[str, Any] | None
    leaf: str

    def get(self) -> Any:
        return self.module.get_extra_state() if self.table is None else self.table[self.leaf]

    def set(self, value: Any) -> None:
        if self.table is None:
            self.module.set_extra_state(value)
        else:
            self.table[self.leaf].copy_(value)


class ModelState:
    def __init__(self, handle: ZeroHandle) -> None:
        self.handle = handle
        self._model = handle.model
        self.slots = handle.slots
        self.comm = handle.comm

    def entries(self) -> dict[str, Slot | Any]:
        """All that a checkpoint holds of the model, with a slot for each parameter that has a master."""
        state = self._listed_by_the_model()
        if state is None:
            state = {key: place.get() for key, place in self._places().items()}
            present = set(map(id, state.values()))
            for identity, slot in self.slots.items():
                if identity not in present:  # it has left the model, but its master is still worth saving
                    state[slot.name] = slot.param
        return {plain_name(key): self.slots.get(id(value), value) for key, value in state.items()}

    def slots_by_key(self) -> dict[str, Slot]:
        return {key: entry for key, entry in self.entries().items() if isinstance(entry, Slot)}

    def _listed_by_the_model(self) -> dict[str, Any] | None:
        """The model's own state dict, if every parameter is in it."""
        state = self._model.state_dict(keep_vars=True)
        return state if self.slots.keys() <= set(map(id, state.values())) else None

    def _places(self) -> dict[str, _Place]:
        places: dict[str, _Place] = {}
        for prefix, module in self._model.named_modules(remove_duplicate=False):
            found = [
                _Place(module, table, leaf)  # type: ignore[arg-type]
                for table in (module._parameters, module._buffers)
                for leaf, tensor in table.items()
                if tensor is not None and leaf not in module._non_persistent_buffers_set
            ]
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                found.append(_Place(module, None, "_extra_state"))
            places |= {plain_name(f"{prefix}.{place.leaf}".removeprefix(".")): place for place in found}
        return places

    def piece(self, slot: Slot) -> Tensor:
        """This rank's piece in FP32: the master itself, or else a copy on the CPU, which spares the device."""
        if slot.master.is_meta:
            return slot.piece_of(_decoded(slot.param)).to("cpu", copy=True)
        return slot.master if slot.master.dtype == torch.float32 else slot.master.cpu().float()

    def gather(self, *, keep: bool) -> dict[str, Any]:
        """What `model.state_dict()` would be if the parameters were the masters, on the CPU. Collective."""
        self.handle.follow_left_out()
        held = ((slot, _decoded(slot.param)) for slot in self.slots.values() if keep and slot.master.is_meta)
        wholes = itertools.chain(self.handle.whole_masters(), held)
        masters = {id(slot.param): whole.to("cpu", copy=True) for slot, whole in wholes if keep}
        if not keep:
            return {}
        state = {
            key: masters[id(entry.param)] if isinstance(entry, Slot) else _on_the_cpu(entry)
            for key, entry in self.entries().items()
        }
        if self._listed_by_the_model() is not None:
            return state
        with self._holding(masters):
            hooked = {plain_name(key): value for key, value in self._model.state_dict().items()}
        # Hooks that only leave entries out would lose masters.
        return state | hooked if hooked.keys() <= state.keys() else hooked

    @contextlib.contextmanager
    def _holding(self, values: Mapping[int, Tensor]) -> Iterator[None]:
        """Lets the model's hooks see `values`, by the identity of the parameters, and CPU copies of all else."""
        originals = [(place.table, place.leaf, place.get()) for place in self._places().values() if place.table]
        substitutes: dict[int, Tensor] = {}
        try:
            for table, leaf, tensor in originals:
                if id(tensor) not in substitutes:
                    value = values[id(tensor)] if id(tensor) in values else _on_the_cpu(tensor)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    substitutes[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
                table[leaf] = substitutes[id(tensor)]
            yield
        finally:
            for table, leaf, tensor in originals:
                table[leaf] = tensor

    def read_full(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """A plain state dict under the keys of `entries`, checked. Nothing is changed."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict of tensors by name; got {type(state_dict).__name__}")
        values = {plain_name(key): value for key, value in state_dict.items()}
        for key, value in values.items():
            if isinstance(value, FlatSlice):
                raise ValueError(f"{key} in state_dict is one rank's piece; use load_state_dict for those")
        if self._listed_by_the_model() is None:
            values = self._through_the_load_hooks(values)
        # Of a tied weight's names, safetensors keeps one.
        names = {key: slot.name for key, slot in self.slots_by_key().items()}
        given = {name: values[key] for key, name in names.items() if key in values}
        values = {key: given[name] for key, name in names.items() if name in given} | values
        self.check(values)
        self.handle.plan.check_values({name: values[key] for key, name in names.items()})
        return values

    def _through_the_load_hooks(self, values: dict[str, Any]) -> dict[str, Any]:
        """Loads into substitutes for the parameters. Whatever the hooks did not fill is left out of the result."""
        places = self._places()
        extra = {key: place.get() for key, place in places.items() if place.table is None}
        blanks = {
            identity: torch.full(slot.shape, math.nan, dtype=torch.float32, device="cpu")
            for identity, slot in self.slots.items()
        }
        is_master = {key for key, place in places.items() if place.table and id(place.get()) in blanks}
        with self._holding(blanks):
            try:
                spelled = {plain_name(key): key for key in self._model.state_dict()}
                given = {spelled.get(key, key): value for key, value in values.items()}
                outcome = self._model.load_state_dict(given, strict=False)
                loaded = {key: place.get() for key, place in places.items()}
            except (KeyError, RuntimeError) as error:
                raise ValueError(f"the model refuses state_dict ({error}); {_SAME_MODEL}") from error
            finally:
                for key, value in extra.items():
                    places[key].set(value)
        unset = {key for key in is_master if loaded[key].isnan().any() and not _has_nan(values.get(key))}
        unset |= set(map(plain_name, outcome.missing_keys)) - is_master
        unexpected = {key: values.get(key) for key in map(plain_name, outcome.unexpected_keys)}
        return {key: value for key, value in loaded.items() if key not in unset} | unexpected

    def check(self, values: Mapping[str, Any], optional: Collection[str] = ()) -> None:
        entries = self.entries()
        optional = set(optional)
        for key, entry in entries.items():
            if key not in values:
                if key not in optional:
                    raise ValueError(f"state_dict has no {key}; {_SAME_MODEL}")
            elif isinstance(entry, (Slot, Tensor)) and not key.endswith("_extra_state"):
                _check_tensor(key, values[key], entry.shape)
        for key in values:
            if key not in entries:
                raise ValueError(f"state_dict has {key}, which the model lacks; {_SAME_MODEL}, or remove that key")

    @torch.no_grad()
    def load(self, values: Mapping[str, Any]) -> None:
        """`values` have passed `check`. Collective. Masters come last, since a module may refuse its extra state."""
        entries = self.entries()
        listed = self._listed_by_the_model()
        others = {key: values[key] for key, entry in entries.items() if not isinstance(entry, Slot)}
        if listed is None:
            places = self._places()
            for key, value in others.items():
                places[key].set(value)
        else:
            spelled = {key: others[plain_name(key)] for key in listed if plain_name(key) in others}
            self._model.load_state_dict(spelled, strict=False)
        slots = {key: entry for key, entry in entries.items() if isinstance(entry, Slot)}
        given = {slot.name: values[key] for key, slot in slots.items() if len(slot.master)}
        waiting: dict[str, Tensor] = {}
        for bucket in self.handle.buckets:
            pieces = ((slot, _piece_in(given[slot.name], slot)) for slot in bucket.slots if slot.name in given)
            if bucket.is_held_as_bytes:
                self._load_bytes(bucket, pieces, waiting)
            else:
                for slot, piece in pieces:
                    bucket.store(slot, piece)

    def _load_bytes(self, bucket: Bucket, pieces: Iterable[tuple[Slot, Tensor]], waiting: dict[str, Tensor]) -> None:
        """`waiting` holds whole weights until the others that share their global scale have come."""
        share = torch.zeros_like(bucket.masters, dtype=torch.float32, device=bucket.slots[0].param.device)
        for slot, piece in pieces:
            share[slot.own] = piece
        wholes = bucket.gather(share, self.comm)
        waiting.update((slot.name, whole) for slot, whole in zip(bucket.slots, wholes, strict=True))
        plan = self.handle.plan
        params: dict[str, Any] = self.handle.params
        for group in plan.grouped_by_scale(plan.frozen):
            if all(name in waiting for name in group):
                values = {name: waiting.pop(name) for name in group}
                # A weight's own values leave its bytes alone, since casting them again may give other bytes.
                if all(torch.equal(values[name], _decoded(params[name])) for name in group):
                    continue
                if group[0] in plan.loaded:  # it accepts only the values that it has
                    params[group[0]].copy_(values[group[0]])
                else:
                    for name, plane in _cast_as_saved(values, plan).items():
                        if name in plan.transposed:
                            become(params[name], ByteBacked.of(plane, params[name].dtype, is_frozen=True))
                        else:
                            params[name].fill(plane)


def _cast_as_saved(values: Mapping[str, Tensor], plan: Plan) -> dict[str, Plane]:
    """Release 0.2 cast no transposes. A stack that it saved keeps its blocks, since others would round it again."""
    recipe = plan.policy.frozen_recipe
    planes = cast_together(values, recipe, plan.transposed)
    if plan.transposed.isdisjoint(values):
        return planes

    def error_of(cast: Mapping[str, Plane]) -> float:
        return sum(float(torch.dist(cast[name].dequantize(torch.float32), each)) for name, each in values.items())

    earlier = cast_together(values, recipe)
    return earlier if 10 * error_of(earlier) < error_of(planes) else planes


def _decoded(param: Tensor) -> Tensor:
    """What a checkpoint holds of a weight that has no master."""
    return param.plane().dequantize(torch.float32) if isinstance(param, ByteBacked) else param.detach().float()


def _piece_in(value: Tensor, slot: Slot) -> Tensor:
    return value.flat if isinstance(value, FlatSlice) else slot.piece_of(value)


def _on_the_cpu(entry: Any) -> Any:
    return entry.detach().to("cpu", copy=True) if isinstance(entry, Tensor) else entry


def _has_nan(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(value.isnan().any())


def _check_tensor(key: str, value: Any, shape: torch.Size) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{key} in state_dict is a {type(value).__name__}, not a tensor; {_SAME_MODEL}")
    if value.shape != shape:
        raise ValueError(f"{key} has shape {value.shape} in state_dict and {shape} in the model; they must agree")
    if value.is_meta:
        raise ValueError(f"{key} in state_dict is on the meta device, and has no values; load it first")
