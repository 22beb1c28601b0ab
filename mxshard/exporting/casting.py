"""The way from a bucket of masters to the planes that are exported: merged, cast and gathered.

A weight is merged where it lies, and cast once. But on a base of four bits, the update is added to the gathered plane:
a new cast would choose other scales, and so round the whole base anew.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mxshard.exporting import merging
from mxshard.exporting.gathering import Finish, start_bucket
from mxshard.exporting.live_model import LiveModel, four_bit_recipe_of
from mxshard.policy.selection import weights_of
from mxshard.tensors.planes import Plane, quantize
from mxshard.weights.amax import amax_of_each
from mxshard.weights.earlier_casts import quantized_before
from mxshard.weights.masters import Master, MasterView


class Casting:
    """Construction and `start` are collective, as is the result of that. What `dtypes` lists is not cast."""

    def __init__(self, model: LiveModel, dtypes: Mapping[str, torch.dtype], view: MasterView) -> None:
        self._model, self._dtypes, self._device = model, dtypes, view.device
        self._trained_in_four_bits = {name for name in model.cast if four_bit_recipe_of(model.masters[name])}
        adapted = {
            name: model.masters[name]
            for name in model.cast
            if name in model.adapters and name not in self._trained_in_four_bits
        }
        self._at_random = quantized_before(adapted, model.recipe, view) if adapted else set()
        self._merged_late = (
            self._trained_in_four_bits | self._at_random
            if model.recipe.format.has_four_bits
            else self._trained_in_four_bits
        )
        if model.recipe.format.has_four_bits and (others := adapted.keys() - self._at_random):
            name = model.recipe.format.name
            raise ValueError(
                f"the adapters of {min(others)} were not trained on a base in {name}, so that cast would undo much of "
                f'their gain; train them with frozen="{name.lower()}", or export in 8 bits, with format="mxfp8"'
            )
        self._trained_amax = _amax_in_training(model, view)

    @torch.no_grad()
    def start(self, bucket: Mapping[str, Master]) -> Finish:
        recipe, device = self._model.recipe, self._device
        updates = merging.gather_updates(bucket, self._model.adapters, recipe, device)
        masters = dict(bucket)
        for name, master in bucket.items():
            if name in updates and name not in self._merged_late:
                masters[name] = merging.merged(master, updates[name], recipe if name in self._at_random else None)
            elif recipe.format.has_four_bits and master.is_held_as_bytes and not four_bit_recipe_of(master):
                masters[name] = merging.in_fp32(master, device)
        afresh = {
            name: each
            for name, each in masters.items()
            if name not in self._dtypes and name not in self._trained_in_four_bits
        }
        amax = self._trained_amax | amax_of_each(afresh, recipe, device)
        # What training saw in four bits is gathered so, even for an export in eight.
        recipes = {name: (name in self._trained_in_four_bits and self._model.four_bits) or recipe for name in masters}
        started = [
            start_bucket({n: masters[n] for n in masters if recipes[n] == each}, self._dtypes, each, device, amax)
            for each in dict.fromkeys(recipes.values())
        ]

        @torch.no_grad()
        def finish() -> dict[str, Plane | Tensor]:
            wholes = {name: whole for part in started for name, whole in part().items()}
            for name, whole in wholes.items():
                if name in self._merged_late and isinstance(whole, Plane):
                    wholes[name] = self._finished(whole, updates.get(name))
            return wholes

        return finish

    def _finished(self, plane: Plane, update: merging.Update | None) -> Plane:
        recipe = self._model.recipe
        if recipe.format.has_four_bits:
            return merging.added_to_four_bits(plane, update) if update else plane
        master = Master(plane.dequantize(), tuple(plane.shape), torch.float32)
        master = merging.merged(master, update, recipe) if update else master
        return quantize(master.values, recipe).planes[recipe.planes[0]]


def _amax_in_training(model: LiveModel, view: MasterView) -> dict[str, Tensor]:
    """Training may share a global scale with weights that the export leaves uncast, or does not hold."""
    if model.four_bits is None:
        return {}
    params = {name: param for name, param, _ in weights_of(view.model)}
    masters = {name: view.master_of(param) for name, param in params.items()}
    cast = {name: each for name, each in masters.items() if four_bit_recipe_of(each) and not each.is_held_as_bytes}
    amax = {id(params[name]): each for name, each in amax_of_each(cast, model.four_bits, view.device).items()}
    return {name: amax[id(each.tensor)] for name, each in model.members.items() if id(each.tensor) in amax}
