"""Which optimizers can step flat pieces of parameters, and the form of their state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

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
