"""What ZeroOptimizer accepts. Nothing here changes the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mxshard.policy.options import Policy
from mxshard.policy.selection import Weight, choose
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.comm import Comm
from mxshard.weights.byte_backed import ByteBacked, Geometry
from mxshard.zero.buckets import NOT_IN_PARAMS, Role


def uncast_weights(model: nn.Module, weights: list[Weight], roles: dict[str, Role], policy: Policy) -> dict[str, str]:
    """The reason for each weight that travels in its own dtype."""
    if policy.recipe is None:
        return {weight.name: "recipe is None" for weight in weights}
    skipped = choose(model, weights, policy.select, policy.exclude)
    return {name: NOT_IN_PARAMS for name, role in roles.items() if role is Role.LEFT_OUT} | skipped


def roles_of(weights: Sequence[Weight], groups: Sequence[dict[str, Any]]) -> dict[str, Role]:
    listed = {id(param) for group in groups for param in group["params"]}
    return {
        name: (Role.TRAINED if id(param) in listed else Role.LEFT_OUT) if param.requires_grad else Role.FROZEN
        for name, param, _ in weights
    }


def check_weights(model: nn.Module, weights: Sequence[Weight], skipped: dict[str, str], comm: Comm) -> None:
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel) or type(module).__name__ == "DeepSpeedEngine":
            raise ValueError(
                f"model is wrapped in {type(module).__name__}; pass the plain model: ZeroOptimizer averages"
            )
    for name, param, _ in weights:
        if isinstance(param, ByteBacked):  # an earlier ZeroOptimizer's
            continue
        if type(param) is not nn.Parameter:
            raise TypeError(f"{name} is a {type(param).__name__}; pass an unsharded model, or use mxshard.enable_fsdp")
        check_tensor(name, param, device=weights[0].param.device, contiguous=name not in skipped)
        comm.check_device(name, param.device)
    check_no_shared_memory(weights)


def check_no_shared_memory(weights: Sequence[Weight]) -> None:
    """Each parameter gets a master of its own, so two that share memory would overwrite each other."""
    earlier, earlier_end = None, 0
    with_memory = [weight for weight in weights if not isinstance(weight.param, ByteBacked) and weight.param.data_ptr()]
    for weight in sorted(with_memory, key=lambda weight: weight.param.data_ptr()):
        param = weight.param
        if earlier and param.data_ptr() < earlier_end and (param.requires_grad or earlier.param.requires_grad):
            raise ValueError(
                f"{earlier.name} and {weight.name} are two parameters in the same memory. Tie them by assigning the "
                "parameter itself (b.weight = a.weight) and not its .data, or give one a clone."
            )
        reach = Geometry(param.shape, param.stride()).end
        # The gaps of a strided view may belong to another parameter.
        end = param.data_ptr() + (param.nbytes if reach == param.numel() else param.itemsize)
        if end > earlier_end:
            earlier, earlier_end = weight, end


def parameter_groups(model: nn.Module, params: Any, weights: Sequence[Weight]) -> list[dict[str, Any]]:
    """`params` in the normal form of torch.optim, after its checks."""
    groups = Optimizer(model.parameters() if params is None else params, {}).param_groups
    known = {id(weight.param) for weight in weights}
    trained = [param for group in groups for param in group["params"] if param.requires_grad and param.numel()]
    if not trained:
        raise ValueError("no parameter requires a gradient; unfreeze one, or pass params that has one")
    if not known.issuperset(map(id, trained)):
        raise ValueError("params has a tensor that is not a floating-point parameter of model; register it there")
    return groups


def describe(
    model: nn.Module, weights: Sequence[Weight], skipped: dict[str, str], groups: Sequence[dict[str, Any]]
) -> dict[str, str]:
    """All about the model that decides the sizes and the order of collectives."""
    numbers = {id(p): number for number, group in enumerate(groups) for p in group["params"] if p.requires_grad}
    facts = {
        name: f"{tuple(param.shape)} {param.dtype} cast={name not in skipped} group={numbers.get(id(param))} "
        f"requires_grad={param.requires_grad}"
        for name, param, _ in weights
    }
    return facts | {name: str(tuple(buffer.shape)) for name, buffer in model.named_buffers()}
