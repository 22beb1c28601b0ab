"""`AdamW`: both moments in two bytes, with the same bits however the parameters are cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from mxshard.formats.moments import MOST_ROOTS, VERSION
from mxshard.optim import reference
from mxshard.optim.launches import Uploads, launch_batch
from mxshard.optim.planning import Planner, Step, Variant, name_of
from mxshard.optim.reference import Options
from mxshard.optim.state import KINDS, check_stored, converted
from mxshard.runtime.dispatch import never_traced, uses_triton
from mxshard.weights.masters import local_part

_OWN_OPTIONS = "state", "state_version"


class AdamW(torch.optim.AdamW):
    """torch's AdamW for FP32 and BF16 parameters, plain or DTensors, in less memory.

    Given the same gradients, its results have the same bits at any cut. A BF16 parameter keeps its small updates in one
    more byte, which is worth at most half its last bit, so the parameter may be overwritten. `load_state_dict` also
    takes the state of torch's AdamW, and `torch_state_dict` gives one back.

    In 8 bits, the root of the second moment ranges from 2^-44, which is also the least `eps`, to where torch's
    overflows. Above 32 it is coarser.

    Args:
        state: With "8bit" the two moments share two bytes, and are rounded at random. With "fp32" they take eight.
            Like the other options, it may differ between groups.
        foreach, capturable, fused: Without effect. A step is always fused, and can be captured after a first one.
            To schedule `lr` in a CUDA graph, make it a tensor on the GPU.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state: str = "8bit",
    ) -> None:
        options: dict[str, Any] = {"maximize": maximize, "differentiable": differentiable}
        defaults = torch.optim.AdamW([{"params": []}], lr, betas, eps, weight_decay, amsgrad, **options).defaults
        Optimizer.__init__(self, params, defaults | {"state": state, "state_version": VERSION})
        self._set_up()

    def _set_up(self) -> None:
        self.planner = Planner()
        self._upload = Uploads()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_upload" not in vars(self):
            self._set_up()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    @never_traced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates each parameter that has a gradient, once even if it is listed twice."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes that of an `mxshard.AdamW` or of torch's, and converts it to this optimizer's kind of `state`."""
        with self.register_load_state_dict_pre_hook(lambda _, stored: self._converted(stored)):
            super().load_state_dict(state_dict)

    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict for `torch.optim.AdamW`, with FP32 moments on the CPU. BF16 parameters lose their extra bits."""
        stored = self.state_dict()
        states = {}
        for _, param, state, key in self._stored_states(stored):
            wide = converted(param, state, "fp32")
            states[key] = {"step": wide["step"].float().cpu()} | {name: wide[name].cpu() for name in KINDS["fp32"]}
        groups = [{key: group[key] for key in group if key not in _OWN_OPTIONS} for group in stored["param_groups"]]
        return stored | {"state": states, "param_groups": groups}

    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:
            _check_options(group)
        step = self.planner.plan(self.param_groups, self.state)
        for variant in step.batches:
            options = [Options.of(group, variant.kind) for group in self.param_groups]
            if uses_triton(variant.device):
                launch_batch(step, variant, options, self._upload)
            else:
                self._update_in_torch(step, variant, options)
            for number in step.batches[variant].numbers:
                if step.contiguous[number] is not step.parts[number]:
                    step.parts[number].copy_(step.contiguous[number])
        torch.autograd.graph.increment_version(step.params + step.parts)

    def _update_in_torch(self, step: Step, variant: Variant, options: list[Options]) -> None:
        for number, place, row in zip(*step.batches[variant], strict=True):
            state = {key: local_part(value) for key, value in self.state[step.params[number]].items()}
            moments = [state[key] for key in KINDS[variant.kind]]
            tensors = step.contiguous[number], step.grads[number], *moments, state.get("remainder")
            reference.step(tensors, place, int(state["step"].add_(1)), options[row[-1]])

    def _stored_states(self, stored: Mapping[str, Any]) -> Iterator[tuple[str, Tensor, Mapping[str, Any], Any]]:
        """The name, the parameter, the state and its key, for each that has one."""
        for number, (group, saved) in enumerate(zip(self.param_groups, stored["param_groups"], strict=True)):
            for index, (param, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
                if state := stored["state"].get(key):
                    yield name_of(number, index), param, state, key

    def _converted(self, stored: dict[str, Any]) -> dict[str, Any]:
        """torch would cast the codes to each parameter's dtype. It leaves alone what is under any other key."""
        sizes = [[len(group["params"]) for group in each] for each in (stored["param_groups"], self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"state_dict has groups of {sizes[0]} parameters, and this optimizer of {sizes[1]}")
        groups = []
        kinds = {}
        stored_kinds = {}
        for group, saved in zip(self.param_groups, stored["param_groups"], strict=True):
            groups.append(self.defaults | saved | {"state": group["state"]})
            _check_options(groups[-1])
            check_kind("the stored state", saved.get("state", "fp32"))
            kinds.update(dict.fromkeys(group["params"], group["state"]))
            stored_kinds.update(dict.fromkeys(group["params"], saved.get("state", "fp32")))
        found = list(self._stored_states(stored))
        for name, param, state, _ in found:
            check_stored(name, param, state, stored_kinds[param])
        states = {param: converted(param, state, kinds[param]) for _, param, state, _ in found}
        return stored | {"state": states, "param_groups": groups}


def check_kind(name: str, kind: Any) -> None:
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(f'{name} must be "8bit" or "fp32"; got {kind!r}')


def _check_options(group: Mapping[str, Any]) -> None:
    check_kind("state", group["state"])
    if group["state_version"] != VERSION:
        raise ValueError(
            f"the state has version {group['state_version']}, and this mxshard reads version {VERSION}; upgrade mxshard"
        )
    for option in "amsgrad", "differentiable":
        if group[option]:
            raise ValueError(f"mxshard.AdamW has no {option}; leave it out, or use torch.optim.AdamW")
    beta1, beta2 = group["betas"]
    may_overflow = group["state"] == "8bit" and not isinstance(beta1, Tensor) and not isinstance(beta2, Tensor)
    if may_overflow and beta1 and _most_roots_in_a_first_moment(beta1, beta2) > MOST_ROOTS:
        raise ValueError(f'betas are {beta1} and {beta2}, whose moments lie too far apart for 8 bits; use state="fp32"')


def _most_roots_in_a_first_moment(beta1: float, beta2: float) -> float:
    """Whatever the gradients, by the Cauchy-Schwarz inequality."""
    if beta1**2 >= beta2:
        return math.inf
    return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))


def adopt(optimizer: Optimizer, kind: str) -> None:
    """Turns a framework's `torch.optim.AdamW` into ours in place, since its schedulers and wrappers hold it."""
    if type(optimizer) not in (torch.optim.AdamW, AdamW):
        raise ValueError(
            f'optimizer_state="{kind}" is for torch.optim.AdamW, and the optimizer is '
            f"{type(optimizer).__module__}.{type(optimizer).__name__}; use torch's, or leave the option out"
        )
    groups = [optimizer.defaults, *optimizer.param_groups]
    ours = {"state": kind, "state_version": VERSION}
    if type(optimizer) is AdamW and all(group["state"] == kind for group in groups):
        return
    for group in groups:
        _check_options(group | ours)
    stored = optimizer.state_dict() if optimizer.state else None
    for group in groups:
        group.update(ours)
    optimizer.__class__ = AdamW
    vars(optimizer).pop("_step_supports_amp_scaling", None)  # with fused=True, torch's step unscales the gradients
    optimizer.__setstate__({})
    if stored is not None:
        optimizer.load_state_dict(stored)
    if vars(optimizer).pop("step", None):  # a scheduler watches torch's step. This idle one watches ours in its place.
        torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1.0)
