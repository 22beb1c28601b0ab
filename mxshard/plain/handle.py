"""Turning mxshard on for a model that is not sharded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from mxshard.compute.choice import fp8_gemms_of
from mxshard.core.handle import check_is_off, handles_of
from mxshard.core.held_bytes import hand_back, hold_as_bytes
from mxshard.core.plan import Plan, follow_the_checkpoint
from mxshard.core.state_dicts import WholeWeightsHandle
from mxshard.formats.blocks import Stack
from mxshard.formats.recipe import SQUARE
from mxshard.plain.casts import Cast, Place, master_at
from mxshard.plain.guarded import Verdicts
from mxshard.plain.reading import CastParameters
from mxshard.policy.options import Policy, check_compute
from mxshard.policy.selection import Weight, choose, weights_of
from mxshard.runtime.agreement import agree
from mxshard.runtime.checks import check_recipe, check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.step_hooks import before_any_step, parameter_ids
from mxshard.sharded.pipeline import CastPiece
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.masters import Master, MasterView
from mxshard.weights.starts.preparing import Starts
from mxshard.weights.unit import Unit

_ON_THE_CPU = 'The model is on the CPU, where "auto" decodes. For FP8 products, move it to the GPU before this call.'


class _Layer(Unit):
    """One weight, with any that share its global scale."""

    def __init__(self, weights: Sequence[Weight], plan: Plan) -> None:
        self.recipe = plan.recipe_of(weights[0].name)
        self.places: dict[str, Place] = {name: (uses[0].module, uses[0].path[-1]) for name, _, uses in weights}
        sharing = list(self.places.values()) if len(weights) > 1 else []
        self.transposed = plan.transposed
        self.casts = {
            name: Cast(
                self.recipe, sharing, as_bytes=name in plan.choice.as_bytes, is_transposed=name in self.transposed
            )
            for name in self.places
        }

    def masters(self) -> dict[str, Tensor]:
        masters = {name: master_at(place) for name, place in self.places.items()}
        return {name: master for name, master in masters.items() if master is not None and master.requires_grad}

    def pieces(self) -> dict[str, list[CastPiece]]:
        planes = {name: self.casts[name].plane(master) for name, master in self.masters().items()}
        planes |= {name: plane.transposed() for name, plane in planes.items() if plane.is_transposed}
        return {name: [CastPiece(Stack.of(plane.shape), 0, [plane.as_part()])] for name, plane in planes.items()}


class PlainHandle(WholeWeightsHandle):
    """What `enable` did to a model that is not sharded."""

    _parameters_are_masters = True

    def __init__(self, model: nn.Module, plan: Plan, comms: list[Comm]) -> None:
        super().__init__(model, plan)
        self._comms = comms
        weights = {weight.name: weight for weight in weights_of(model)}
        self._frozen = {name: weights[name].param for name in plan.frozen}
        hold_as_bytes(self._frozen, plan.frozen, plan)
        with_masters = plan.grouped_by_scale(name for name in plan.cast if name not in self._frozen)
        self._layers = [_Layer([weights[name] for name in group], plan) for group in with_masters]
        casts: dict[nn.Module, dict[str, Cast]] = {}
        for layer in self._layers:
            for name, cast in layer.casts.items():
                for use in weights[name].uses:
                    casts.setdefault(use.module, {})[use.path[-1]] = cast
        self._verdicts = Verdicts()
        for module, of_the_module in casts.items():
            module._parameters = CastParameters(module, of_the_module, self._verdicts, plan.policy.compute == "auto")
            self._undo.callback(_restore_the_table, module)
        self._keep_frozen_bytes_from_ddp()
        if self._frozen:
            self._undo.enter_context(model.register_load_state_dict_pre_hook(_refuse_to_replace_bytes))
        self._starts = Starts(self._layers, model)
        self._is_sampled, self._has_trained = False, False
        self._gradient_hooks: list[RemovableHandle] = []
        self._hook_gradients()
        self._undo.callback(before_any_step(self._before_step))
        self._attach()

    def master_view(self) -> MasterView:
        """It has only the cast weights, since any other tensor is its own master."""
        cast = {name: master_at(place) for layer in self._layers for name, place in layer.places.items()}
        masters = {
            id(each): Master(
                each, tuple(each.shape), each.dtype, self.policy, is_transposed=name in self.plan.transposed
            )
            for name, each in (cast | self._frozen).items()
        }
        return MasterView(self.model, self._comms, _device_of(self.model), masters)

    def _keep_frozen_bytes_from_ddp(self) -> None:
        """If DDP wraps the model later, it would overwrite them with rank 0's."""
        frozen = set(map(id, self._frozen.values()))
        if names := [name for name, param in self.model.named_parameters() if id(param) in frozen]:
            earlier = getattr(self.model, "_ddp_params_and_buffers_to_ignore", [])
            vars(self.model)["_ddp_params_and_buffers_to_ignore"] = [*earlier, *names]
            self._undo.callback(vars(self.model).update, _ddp_params_and_buffers_to_ignore=earlier)

    def _hook_gradients(self) -> None:
        """One of these shows that a backward pass has begun."""
        self._unhook_gradients()
        trained = [master for layer in self._layers for master in layer.masters().values()]
        self._gradient_hooks = [master.register_hook(self._on_gradient) for master in (*trained[:1], *trained[-1:])]

    def _unhook_gradients(self) -> None:
        for hook in self._gradient_hooks:
            hook.remove()

    @torch._disable_dynamo
    def _on_gradient(self, _: Tensor) -> None:
        """The samples reach the host before the step, which then does not wait. A first update may need no step."""
        if not self._is_sampled:
            self._is_sampled = True
            self._starts.sample()
            if not self._has_trained:
                self._has_trained = True
                self._starts.prepare_all()

    def _before_step(self, optimizer: Optimizer) -> None:
        if torch._C._current_graph_task_id() != -1:  # the steps of an optimizer for each parameter
            return
        self._verdicts.check()
        if self._is_sampled:
            self._starts.prepare_all()
        elif self._has_gradients_in(optimizer):  # the hooks' parameters were replaced, or unused
            self._starts.prepare_now()
            self._hook_gradients()
        self._is_sampled = False

    def _has_gradients_in(self, optimizer: Optimizer) -> bool:
        used = {id(each) for layer in self._layers for each in layer.masters().values() if each.grad is not None}
        return bool(used) and not used.isdisjoint(parameter_ids(optimizer))

    def _hand_back(self) -> None:
        self._unhook_gradients()
        hand_back(self._frozen.values())


def enable_plain(model: nn.Module, **options: Any) -> PlainHandle:
    """Under DDP it is collective."""
    wrapper = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    comms = [] if wrapper is None else [Comm(wrapper.process_group)]
    if wrapper is not None and wrapper is getattr(model, "_orig_mod", model):
        model = wrapper.module
    plan = agree(
        comms,
        lambda: _plan(model, Policy(**options)),
        lambda plan: (
            plan.policy.facts() | dict.fromkeys(plan.cast, "it cast") | dict.fromkeys(plan.frozen, "it frozen")
        ),
        _device_of(model),
    )
    with torch.inference_mode(False):
        return PlainHandle(model, plan, comms)


def _plan(model: nn.Module, policy: Policy) -> Plan:
    check_recipe(policy.recipe)
    assert policy.recipe is not None
    check_is_off(model)
    for module in model.modules():
        if isinstance(module, nn.DataParallel) or type(module).__name__ == "FullyShardedDataParallel":
            raise ValueError(
                f"model is in {type(module).__name__}; use DistributedDataParallel, or FSDP2's fully_shard"
            )
    if policy.compute != "decoded" and policy.recipe != SQUARE:
        raise ValueError(f'compute="{policy.compute}" needs recipe=mxshard.SQUARE on a model that is not sharded')
    if len(policy.recipe.planes) > 1:
        raise ValueError(f"recipe.planes is {policy.recipe.planes}, and two planes need FSDP2; use one plane")
    if policy.gradients != "exact":
        raise ValueError(
            f'gradients="{policy.gradients}" needs FSDP2 or ZeroOptimizer; shard the model, or leave it out'
        )
    weights, device = weights_of(model), _device_of(model)
    check_compute(policy.compute, policy.recipe, [device])
    skipped = follow_the_checkpoint(policy, weights, choose(model, weights, policy.select, policy.exclude))
    plan = Plan(policy, weights, skipped, fp8_gemms_of(device), transposable=[weight.name for weight in weights])
    plan.check_scale_groups(plan.frozen.__contains__, "freeze both or neither")
    for name, param, _ in weights:
        if name in plan.loaded:
            continue
        if name in plan.cast and type(param) is not nn.Parameter:
            raise TypeError(f"{name} is a {type(param).__name__}; call fully_shard first, or leave it out with exclude")
        if name in plan.frozen:
            check_tensor(name, param)
    plan.check_values({name: param for name, param, _ in weights})
    if policy.compute == "auto" and device.type == "cpu" and torch.cuda.is_available():
        plan.notes.append(_ON_THE_CPU)
    return plan


def _device_of(model: nn.Module) -> torch.device:
    """A model that has no values yet is taken to be bound for the GPU."""
    default = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return next((param.device for param in model.parameters() if not param.is_meta), default)


def _refuse_to_replace_bytes(
    model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if metadata.get("assign_to_params_buffers") and handles_of(model):
        for name, param in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
            if isinstance(param, ByteBacked) and name in state:
                raise ValueError(
                    f"assign=True would replace {name}, which is frozen as bytes, with a tensor that is not cast; "
                    "load the weights before mxshard.enable, or call remove() on the handle first"
                )


def _restore_the_table(module: nn.Module) -> None:
    module._parameters = dict(module._parameters.items())
