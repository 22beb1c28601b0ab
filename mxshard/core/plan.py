"""What a policy does to each weight of a model. Making a plan changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from mxshard.compute.choice import Choice
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.formats.recipe import Recipe, recipe_for
from mxshard.policy.fused_layers import scale_groups
from mxshard.policy.options import Policy
from mxshard.policy.report import Report
from mxshard.policy.selection import Weight, is_cast_transposed, is_inputs_first
from mxshard.weights.loaded import UNTRAINABLE, is_loaded
from mxshard.weights.masters import loaded_format
from mxshard.weights.starts.earlier_casts import check_not_rounded_again

_NOT_SQUARE = "its checkpoint's scales are not powers of two for square blocks"


class Plan:
    """`skipped` comes from `follow_the_checkpoint`. `gemms`, `tensor_parallel` and `not_in_fp8` are a `Choice`'s.

    `transposable` names the weights whose transposes could be cast: by default the frozen ones, which are cast whole.

    Attributes:
        cast, skipped, frozen: As in a `Report`.
        loaded: The format of each frozen weight that was loaded as bytes. It keeps them, whatever the policy says.
        transposed: The stacks whose transposes are cast, so that their blocks lie along the inputs.
        choice: How the cast weights are multiplied.
        scale_groups: For the weights that may share NVFP4's global scale, the name of their group.
        notes: Those of the report that the caller has found.
    """

    def __init__(
        self,
        policy: Policy,
        weights: Sequence[Weight],
        skipped: dict[str, str],
        gemms: str | None,
        tensor_parallel: Mapping[str, tuple[int, ...]] = {},
        transposable: Collection[str] | None = None,
        not_in_fp8: Mapping[str, str] = {},
    ) -> None:
        self.policy = policy
        self.notes: list[str] = []
        self.loaded = {name: format for name, param, _ in weights if (format := loaded_format(param))}
        self.skipped = {name: reason for name, reason in skipped.items() if name not in self.loaded}
        cast = [weight for weight in weights if weight.name not in self.skipped]
        self.cast = {name: tuple(param.shape) for name, param, _ in cast}
        self.frozen = tuple(
            name
            for name, param, _ in cast
            if name in self.loaded or (policy.frozen != "masters" and not param.requires_grad)
        )
        self._frozen = set(self.frozen)
        formats = {name: self.loaded.get(name) or self.recipe_of(name).format for name in self.cast}
        self._formats = {name: format.name for name, format in formats.items() if format.name != "MXFP8"}
        self._in_four_bits = {name: self.cast[name] for name in self._formats if name not in self.loaded}
        self.scale_groups = scale_groups(self._in_four_bits, policy.frozen_recipe)
        candidates = self._in_four_bits.keys() & (self._frozen if transposable is None else set(transposable))
        self.transposed = {
            each.name
            for each in cast
            if each.name in candidates and is_cast_transposed(each, self.recipe_of(each.name))
        }
        self._inputs_first = [
            name
            for name, _, uses in cast
            if name in self._in_four_bits and formats[name].kind == "rowwise" and is_inputs_first(uses)
        ]
        not_in_fp8 = dict(not_in_fp8) | {name: skipped[name] for name in self.loaded if name in skipped}
        not_in_fp8 |= {name: _NOT_SQUARE for name, format in self.loaded.items() if format != SQUARE_FORMAT}
        not_in_fp8 |= {name: "it has four bits" for name, format in formats.items() if format.has_four_bits}
        self.choice = Choice(policy.compute, cast, self._frozen, not_in_fp8, gemms, tensor_parallel)

    def recipe_of(self, name: str) -> Recipe:
        if name in self.loaded:
            return recipe_for(self.loaded[name])
        recipe = self.policy.frozen_recipe if name in self._frozen else self.policy.recipe
        assert recipe is not None
        return recipe

    def grouped_by_scale(self, names: Iterable[str]) -> list[list[str]]:
        """Each weight alone, or with those that share its global scale."""
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self.scale_groups.get(name, name), []).append(name)
        return list(groups.values())

    def check_scale_groups(self, caster_of: Callable[[str], object], fix: str) -> None:
        """Weights that share a global scale must be cast together. `caster_of` tells, given a name, what casts it."""
        for first, *others in self.grouped_by_scale(self.scale_groups):
            for name in others:
                if caster_of(name) != caster_of(first):
                    raise ValueError(
                        f"{first} and {name} must share NVFP4's global scale, since engines fuse them, but are cast "
                        f"apart; {fix}, or use MXFP4"
                    )

    def check_values(self, values: Mapping[str, Tensor]) -> None:
        """Refuses values of four bits that the plan would round again. They may be this rank's parts of the weights."""
        if self._in_four_bits:
            recipe = self.policy.frozen_recipe
            check_not_rounded_again(values, self._in_four_bits, recipe, self._inputs_first, self.transposed)

    def report(self, *, notes: Sequence[str] = (), **fields: Any) -> Report:
        """`fields` are those that the way of sharding knows."""
        choice = self.choice
        notes = [*self.notes, *notes]
        if self.policy.compute == "fp8" and choice.decoded and not choice.fp8:
            example = "{} ({})".format(*next(iter(choice.decoded.items())))
            notes.append(
                f'compute="fp8" multiplies nothing in FP8 here, since every cast weight is decoded, such as {example}.'
            )
        if (frozen := self.policy.frozen) != "masters" and not self.frozen:
            notes.append(
                f'frozen="{frozen}" changes nothing here, since no cast weight is frozen. Freeze the weights first.'
            )
        if frozen in ("nvfp4", "mxfp4") and any(each.name.lower() != frozen for each in self.loaded.values()):
            notes.append(f'frozen="{frozen}" leaves alone the weights that were loaded as bytes of another format.')
        if across_the_sum := [name for name in self._inputs_first if name not in self.transposed]:
            notes.append(
                f"{across_the_sum[0]} and its like are stored as [inputs, outputs], so their blocks of four bits "
                "lie along the outputs, and an export stores them decoded."
            )
        own: dict[str, Any] = {
            "cast": dict(self.cast),
            "skipped": dict(self.skipped),
            "decoded": dict(choice.decoded),
            "fp8": choice.fp8,
            "frozen": self.frozen,
            "paths": {name: choice.path_of(name) for name in choice.fp8},
            "layers": choice.paths_of_layers(),
            "formats": dict(self._formats),
        }
        own |= dict.fromkeys(["mxfp8_bytes", "bf16_bytes", "exchange_bytes"], 0)
        return Report(**own | fields, notes=tuple(notes))


def follow_the_checkpoint(policy: Policy, weights: Sequence[Weight], skipped: dict[str, str]) -> dict[str, str]:
    """`skipped`, and the frozen weights that a checkpoint has left in 16 bits beside its bytes, on purpose."""
    loaded = {name: param for name, param, _ in weights if is_loaded(param)}
    if trained := next((name for name, param in loaded.items() if param.requires_grad), None):
        raise ValueError(f"{trained} {UNTRAINABLE}")
    if not loaded or policy.select is not None or policy.frozen != "masters":
        return skipped
    # PEFT's copy of a module was cast while it trained, and is frozen when its adapter is loaded again.
    trained_copies = {name for name, _, _ in weights if ".modules_to_save." in name}
    left = (name for name, param, _ in weights if not (param.requires_grad or name in loaded or name in trained_copies))
    return dict.fromkeys(left, "frozen, and not quantized in its checkpoint") | skipped
