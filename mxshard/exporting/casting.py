"""The way from a bucket of masters to the planes that are exported: merged, cast and gathered.

An adapter was trained beside the weight that its layer saw. So where training casts that weight, the update is added to
the cast, and not to the master: to the gathered plane, or to the shards of a base that is held as FP8 bytes.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping

import torch
from torch import Tensor

from mxshard.exporting import merging
from mxshard.exporting.four_bit_merging import added_to_four_bits
from mxshard.exporting.gathering import Finish, start_bucket
from mxshard.exporting.live_model import LiveModel, forward_plane, four_bit_recipe_of
from mxshard.policy.selection import weights_of
from mxshard.tensors.planes import Plane, plane_of
from mxshard.weights.amax import amax_of_each
from mxshard.weights.loaded import is_loaded
from mxshard.weights.masters import Master, MasterView
from mxshard.weights.starts.earlier_casts import quantized_before


class Casting:
    """Construction and `start` are collective, as is the result of that. What `dtypes` lists is not cast.

    What `transposed` lists is cast so, unless training casts it otherwise.
    """

    def __init__(
        self, model: LiveModel, dtypes: Mapping[str, torch.dtype], transposed: Collection[str], view: MasterView
    ) -> None:
        self._model, self._dtypes, self._device = model, dtypes, view.device
        recipe, cast, wider = model.recipe, set(model.cast), model.left_in_fp8()
        # The weights that are gathered as training casts them, each with that recipe, and are merged afterwards.
        self._as_trained = {
            name: forward_plane(master.recipe)
            for name, master in model.masters.items()
            if master.recipe and (name in wider or self._is_gathered_as_trained(name, name in cast))
        }
        self._transposed = {name for name in transposed if name not in self._as_trained}
        self._transposed |= {name for name in self._as_trained if model.masters[name].is_cast_transposed}
        others = {name: model.masters[name] for name in model.adapters if name in cast and name not in self._as_trained}
        self._quantized_before = quantized_before(others, recipe, view) if others else set()
        unquantized = {name: master for name, master in others.items() if name not in self._quantized_before}
        if recipe.format.has_four_bits and unquantized:
            format = recipe.format.name
            raise ValueError(
                f"the adapters of {min(unquantized)} were not trained on a base in {format}, so that cast would undo "
                f'much of their gain; train them with frozen="{format.lower()}", or export in 8 bits, with '
                'format="mxfp8"'
            )
        self._steps = merging.steps_of_16_bits(unquantized, view.device)
        self._trained_amax = _amax_in_training(model, view)
        self._scale_groups = model.scale_groups()

    def _is_gathered_as_trained(self, name: str, is_cast: bool) -> bool:
        """For a weight that training casts."""
        master = self._model.masters[name]
        if is_cast and four_bit_recipe_of(master):
            return True
        is_narrowed = is_cast and self._model.recipe.format.has_four_bits
        if is_narrowed or (master.is_held_as_bytes and not is_loaded(master.values)):
            return False
        has_other_blocks = is_cast and master.recipe is not None and forward_plane(master.recipe) != self._model.recipe
        return name in self._model.adapters or has_other_blocks

    @torch.no_grad()
    def start(self, bucket: Mapping[str, Master]) -> Finish:
        recipe, device = self._model.recipe, self._device
        updates = merging.gather_updates(bucket, self._model.adapters, recipe, device)
        masters = dict(bucket)
        others = [name for name in bucket if name not in self._as_trained]
        for name, master in bucket.items():
            if recipe.format.has_four_bits and name not in self._dtypes:
                if master.is_held_as_bytes and not four_bit_recipe_of(master):
                    masters[name] = merging.in_fp32(master, device)
            elif name in updates and name not in self._as_trained:
                at_random = name in self._quantized_before
                masters[name] = merging.merged(master, updates.pop(name), recipe, at_random, self._steps.get(name))
        afresh = {name: masters[name] for name in others if name not in self._dtypes}
        amax = self._trained_amax | amax_of_each(afresh, recipe, device)
        dtypes = {name: self._dtypes[name] for name in others if name in self._dtypes}
        recipes = {name: self._as_trained.get(name, recipe) for name in bucket}
        # Their blocks would cross any cut of their rows, so they are cast once they are whole.
        transposed = [name for name in bucket if name in self._transposed and not masters[name].is_held_as_bytes]
        dtypes |= dict.fromkeys(transposed, torch.float32)
        started = [
            start_bucket({name: masters[name] for name in bucket if recipes[name] == each}, dtypes, each, device, amax)
            for each in dict.fromkeys(recipes.values())
        ]

        @torch.no_grad()
        def finish() -> dict[str, Plane | Tensor]:
            wholes = {name: whole for part in started for name, whole in part().items()}
            for name in transposed:
                wholes[name] = plane_of(wholes[name], recipes[name], is_transposed=True)  # type: ignore[arg-type]
            self._finish_planes(wholes, updates)
            return wholes

        return finish

    def _finish_planes(self, wholes: dict[str, Plane | Tensor], updates: Mapping[str, merging.Update]) -> None:
        """Adds the updates that are left, and brings each plane to the form in which it is exported."""
        recipe = self._model.recipe
        planes = {name: whole for name, whole in wholes.items() if isinstance(whole, Plane)}
        for name in planes.keys() & self._dtypes.keys():
            plane = planes.pop(name)
            decoded = Master(plane.dequantize(), tuple(plane.shape), torch.float32)
            wholes[name] = merging.merged(decoded, updates[name], recipe).values.to(self._dtypes[name])
        forms = {name: merging.as_its_bytes_lie(plane, updates.get(name)) for name, plane in planes.items()}
        updates = {name: update for name, (_, update) in forms.items() if update}
        in_four_bits: dict[Hashable, dict[str, Plane]] = {}  # by the global scale that they share
        merged = {}
        for name, (plane, update) in forms.items():
            if plane.format.has_four_bits and recipe.format.has_four_bits:
                in_four_bits.setdefault(self._scale_groups.get(name, name), {})[name] = plane
            elif plane.format.has_four_bits:
                merged[name] = merging.added_in_fp8(plane, update, recipe)
            elif update and is_loaded(self._model.masters[name].values):
                merged[name] = merging.added_under_its_scales(plane, update)
            elif update:
                merged[name] = merging.added_in_fp8(plane, update, self._as_trained[name])
        for group in in_four_bits.values():
            if not updates.keys().isdisjoint(group):
                merged |= added_to_four_bits(group, updates, recipe)
        wholes |= {name: merging.shaped_like(plane, planes[name]) for name, plane in merged.items()}


def _amax_in_training(model: LiveModel, view: MasterView) -> dict[str, Tensor]:
    """Training may share a global scale with weights that the export leaves uncast, or does not hold."""
    if model.four_bits is None:
        return {}
    params = {name: param for name, param, _ in weights_of(view.model)}
    masters = {name: view.master_of(param) for name, param in params.items()}
    cast = {name: each for name, each in masters.items() if four_bit_recipe_of(each) and not each.is_held_as_bytes}
    amax = {id(params[name]): each for name, each in amax_of_each(cast, model.four_bits, view.device).items()}
    return {name: amax[id(each.tensor)] for name, each in model.members.items() if id(each.tensor) in amax}
