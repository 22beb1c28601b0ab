"""What a loader expects of a checkpoint: which names, and which of them it can take quantized."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxshard.policy.patterns import plain_name
from mxshard.policy.selection import modules_of

CONFIG = "config.json"
NOT_LINEAR = "not the weight of a linear layer"
REARRANGED = "transformers rearranges it as it loads"
TIED = "tied to another weight"
WRAPPER = "wrapper."  # before the names of what a module around one of transformers' models holds, such as a value head

Tensors = dict[str, Tensor]


class Route(NamedTuple):
    """How some of a source's tensors are stored.

    Attributes:
        inputs: Their names in the source.
        outputs: The stored names, with their shapes.
        modules: The loader's names for the modules that have the tensor as their weight.
        obstacle: Why they cannot be stored quantized, whatever their shapes.
        convert: Makes the outputs from the inputs. Without it there is one input, stored under each name.
        holds_experts: There is one input, of experts, and the outputs are runs of its rows, in their order.
        is_transposed: The outputs are, or are runs of the rows of, the transpose of the one input.
    """

    inputs: tuple[str, ...]
    outputs: dict[str, tuple[int, ...]]
    modules: tuple[str, ...] = ()
    obstacle: str | None = None
    convert: Callable[[Tensors], Tensors] | None = None
    holds_experts: bool = False
    is_transposed: bool = False

    @property
    def is_converted_on_load(self) -> bool:
        """Whether transformers makes its own tensors from these weights."""
        return self.holds_experts or (
            self.obstacle == REARRANGED and any(key.endswith(".weight") for key in self.outputs)
        )


class Architecture(NamedTuple):
    """A model, as one source of its tensors sees it.

    Attributes:
        routes: Each of the source's tensors is the input of one.
        linear_modules: The loader's names for all its linear layers.
        kept_in_fp32: The source's tensors that the model declares to need FP32.
        write_configs: Writes `config.json`, and what belongs beside it, into a folder.
        base_prefix: The name under which a class with a head holds the rest. None if transformers has no such model.
        why_unloadable: Why its own library would not load a folder, in any layout.
        renamed: The stored names that transformers has to change as it loads.
        why_unloadable_packed: As `why_unloadable`, if these modules have `weight_packed` in place of their weights;
            given whether the config says "dequantize".
        text_model_type: The `model_type` of its language model.
        has_text_only_class: Whether transformers has a class that loads the language model alone from its folder.
        towers: The modules for images or sound, with their projectors, under the loader's names and the stored ones.
        transposed: The stored names of the stacks that are stored as their transposes.
    """

    routes: list[Route]
    linear_modules: list[str]
    kept_in_fp32: set[str]
    write_configs: Callable[[Path], object]
    base_prefix: str | None = None
    why_unloadable: str | None = None
    renamed: tuple[str, ...] = ()
    why_unloadable_packed: Callable[[Collection[str], bool], str | None] = lambda *_: None
    text_model_type: str | None = None
    has_text_only_class: bool = False
    towers: tuple[str, ...] = ()
    transposed: tuple[str, ...] = ()

    def with_obstacle(self, names: Collection[str], reason: str) -> Architecture:
        """These tensors will be stored decoded."""
        routes = [
            route._replace(obstacle=route.obstacle or reason) if route.inputs[0] in names else route
            for route in self.routes
        ]
        return self._replace(routes=routes)


class Member(NamedTuple):
    """A parameter or a persistent buffer. A tied one has several names, each with the module that holds it there."""

    tensor: Tensor
    holders: dict[str, nn.Module]


def members_of(model: nn.Module) -> dict[str, Member]:
    """By their first names, without the parts that wrappers add."""
    found: dict[int, Member] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        params = module.named_parameters(prefix, recurse=False, remove_duplicate=False)
        buffers = module.named_buffers(prefix, recurse=False, remove_duplicate=False)
        for name, tensor in itertools.chain(params, buffers):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set and not _is_stale_scale(name, module):
                found.setdefault(id(tensor), Member(tensor, {})).holders[plain_name(name)] = module
    return {next(iter(member.holders)): member for member in found.values()}


def _is_stale_scale(name: str, module: nn.Module) -> bool:
    """compressed-tensors leaves a weight's scales in its module when it decodes it. Ours have the same names."""
    return name.endswith(("weight_scale", "weight_global_scale")) and hasattr(module, "quantization_status")


def shallow_copy(module: nn.Module, **changes: object) -> Any:
    """With other attributes. `copy.copy` would build a module of FSDP2's anew."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin


def direct_route(name: str, member: Member, stored_names: list[str]) -> Route:
    """For a tensor that is stored as the model holds it."""
    modules = tuple(each.removesuffix(".weight") for each in member.holders if each.endswith(".weight"))
    holder, obstacle = member.holders[name], None
    if len(member.holders) > 1:
        obstacle = TIED
    elif not isinstance(holder, nn.Linear) or name.rpartition(".")[2] != "weight":
        obstacle = f"{NOT_LINEAR}, but of a {type(holder).__name__.removeprefix('FSDP')}"
    return Route((name,), dict.fromkeys(stored_names, tuple(member.tensor.shape)), modules, obstacle)


def transposing_route(name: str, shape: tuple[int, ...], stored_name: str) -> Route:
    def convert(tensors: Tensors) -> Tensors:
        return {stored_name: tensors[name].mT}

    return Route((name,), {stored_name: (*shape[:-2], shape[-1], shape[-2])}, obstacle=REARRANGED, convert=convert)


def linear_modules_of(model: nn.Module) -> list[str]:
    return [name for name, module in modules_of(model).items() if isinstance(module, nn.Linear)]


def plain_architecture(model: nn.Module, members: Mapping[str, Member]) -> Architecture:
    """For a model that transformers does not know. Every name is stored, as `load_state_dict` expects."""
    routes = [direct_route(name, member, list(member.holders)) for name, member in members.items()]
    plain = Architecture(routes, linear_modules_of(model), set(), lambda folder: (folder / CONFIG).write_text("{}"))
    if any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__):
        return plain._replace(why_unloadable=f"diffusers cannot load {type(model).__name__} in any of the formats")
    return plain
