"""What ZeroOptimizer accepts. Nothing here changes the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mxshard.policy.options import Policy
from mxshard.policy.selection import Weight, choose
from mxshard.runtime.checks import check_tensor
from mxshard.runtime.comm import Comm
from mxshard.weights.byte_backed import ByteBacked, Geometry
from mxshard.zero.buckets import NOT_IN_PARAMS, Role
from mxshard.zero.state.checkpoint import options_of

_USE_ANOTHER = "Use an elementwise optimizer such as AdamW, or mxshard.enable on the plain model or under FSDP2."
# Some of these start as Adam does, and so would pass a trial.
_NEEDS_MORE = {
    "muon": "orthogonalises whole matrices",
    "adafactor": "factors its state by the rows and columns of whole matrices",
    "lbfgs": "searches along a direction made from all parameters",
    "shampoo": "preconditions whole matrices",
    "soap": "preconditions whole matrices",
    "lamb": "scales by the norm of whole tensors",
    "lars": "scales by the norm of whole tensors",
    "sparseadam": "needs sparse gradients",
}


def check_optimizer_class(kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        raise TypeError(f"optimizer_class must be a class such as torch.optim.AdamW, not an instance; got {kind!r}")
    for base in kind.__mro__:
        for word, reason in _NEEDS_MORE.items():
            if base.__name__.lower().endswith(word):
                raise ValueError(f"{kind.__name__} {reason}, and a rank holds only flat pieces. {_USE_ANOTHER}")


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


def trial_step(
    kind: type[Optimizer], groups: Sequence[dict[str, Any]], defaults: dict[str, Any], device: torch.device
) -> Optimizer:
    """One step on a parameter of two elements in each group: checks the options, and shows the form of the state."""
    stand_ins = [torch.ones(2, dtype=torch.float32, device=device, requires_grad=True) for _ in groups]
    trial = kind([options_of(group) | {"params": [p]} for group, p in zip(groups, stand_ins, strict=True)], **defaults)
    for param in stand_ins:
        param.grad = torch.ones_like(param)
    trial.step()
    return trial


def check_is_elementwise(kind: type[Optimizer], group: dict[str, Any], defaults: dict[str, Any], device: Any) -> None:
    """Some steps on a matrix must equal those on its two flat pieces, each in an optimizer of its own."""
    generator = torch.Generator().manual_seed(0)
    shape, cut = (64, 128), 33 * 128 + 32
    rows_of_many_sizes = torch.randn(4, *shape, generator=generator, device="cpu") * torch.arange(1, 65)[:, None]
    start, *gradients = rows_of_many_sizes.to(device)
    options = options_of(group) | ({"lr": 0.1} if isinstance(group.get("lr"), float) else {})

    def update_of(part: slice | None) -> Tensor:
        def piece(whole: Tensor) -> Tensor:
            return (whole if part is None else whole.view(-1)[part]).clone()

        param = piece(start).requires_grad_()
        optimizer = kind([options | {"params": [param]}], **defaults)
        for gradient in gradients:
            param.grad = piece(gradient)
            optimizer.step()
        for key, value in optimizer.state[param].items():
            is_like_it = type(value) is Tensor and (value.shape == param.shape or value.numel() == 1)
            if isinstance(value, Tensor) and not is_like_it:
                raise ValueError(f"its state {key} is not a plain tensor in the parameter's shape")
        return (param.detach() - piece(start)).view(-1)

    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.compiler.set_stance("force_eager"):
            whole, again = update_of(None), update_of(None)
            pieces = torch.cat([update_of(slice(cut)), update_of(slice(cut, None))])
    except Exception as error:  # whatever stops it here would stop the first step
        raise ValueError(f"{kind.__name__} cannot step flat pieces: {error}. {_USE_ANOTHER}") from error
    # An optimizer that adds noise differs from itself as much.
    if (whole - pieces).norm() > 1e-4 * whole.norm() + 2 * (whole - again).norm():
        raise ValueError(
            f"{kind.__name__} is not elementwise: its step on a matrix differs from that on the matrix's pieces, which "
            f"are all that a rank holds. {_USE_ANOTHER}"
        )
