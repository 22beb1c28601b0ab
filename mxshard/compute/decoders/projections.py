"""Linear layers that share an input, with their biases and adapters, as one step of a fused node.

A step appends what its derivative needs to the node's tape, and pops it from there. It keeps nothing of its input,
which the node makes again.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.compute.arguments import can_join
from mxshard.compute.decoders.adapters import Adapters
from mxshard.compute.decoders.linears import LinearForm
from mxshard.compute.generating import cast_at, takes_one_launch, times_encoded
from mxshard.compute.products import matrices_of, prepare, times_weights, weight_gradients
from mxshard.compute.reading import Unreadable
from mxshard.compute.watching import with_values
from mxshard.tensors.activations import Rows, Wanted
from mxshard.tensors.operands import Matrix
from mxshard.weights.byte_backed import ByteBacked

Place = tuple[nn.Module, str]


def places_of(layers: Sequence[LinearForm]) -> list[Place]:
    """Where a projection's parameters are: its weights, its biases, and those of its `Adapters`."""
    adapters = [layer.adapter for layer in layers if layer.adapter]
    modules = *(each.down for each in adapters), *(each.up for each in adapters)
    of_bases = [(layer.base, name) for name in ("weight", "bias") for layer in layers]
    return of_bases + [(module, "weight") for module in modules]


class Projection:
    """Prepared for these parameters, and for activations `like` this tensor, which is [0, their width].

    Args:
        gemms: The kind of FP8 product to use. With None, it multiplies the decoded weights.

    Attributes:
        reads, reads_again: The forms of the input that the forward pass needs, and those that `gradients` needs.
        reads_of_grad: The forms of the output's gradient.
    """

    def __init__(self, layers: Sequence[LinearForm], params: Sequence[Any], like: Tensor, gemms: str | None) -> None:
        self._count = count = len(layers)
        weights, biases, of_adapters = params[:count], params[count : 2 * count], params[2 * count :]
        self.param_count, self.dtype = len(params), like.dtype
        self._rows = tuple(weight.shape[0] for weight in weights)
        self.outputs = sum(self._rows)
        _check_shapes(layers, params, like.shape[1])
        if gemms and count > 1 and not can_join(weights, gemms == "mxfp8"):
            raise Unreadable("weights that cannot be joined")
        self._product = prepare(like, weights, self.dtype, native=gemms == "mxfp8") if gemms else None
        self._casts = [cast_at(layer.base, "weight") for layer in layers]
        self._takes_one_launch = takes_one_launch(weights, self._casts, like, like.dtype)
        self._adapters = Adapters(layers, self._rows, of_adapters, like) if of_adapters else None
        self._trains, self._trains_biases, self._trains_adapters = (
            any(each is not None and each.requires_grad for each in group) for group in (weights, biases, of_adapters)
        )
        # The passes do not pad their casts, nor the halves of a gate and its up. The product's own casts do.
        takes_casts = gemms == "fp8" and self.outputs % 32 == like.shape[1] % 16 == 0
        self.reads = self._forms(bool(of_adapters) or not takes_casts, takes_casts)
        self.reads_again = self._forms(
            self._trains_adapters or (self._trains and not takes_casts), self._trains and takes_casts
        )
        self.reads_of_grad = self._forms(self.reads.dtype is not None or self._trains_biases, takes_casts)

    def _forms(self, values: bool, cast: bool) -> Wanted:
        return Wanted(self.dtype if values else None, cast)

    def forward(self, x: Rows, params: Sequence[Any], tape: list[Any], is_generating: bool) -> Tensor:
        """`is_generating` if each sequence has one token."""
        count, product = self._count, self._product
        weights, bias = params[:count], params[count]
        if bias is not None:
            bias = (bias.contiguous() if count == 1 else torch.cat(params[count : 2 * count])).to(self.dtype)  # type: ignore[arg-type]
        if product is not None:
            matrices = product.matrices or matrices_of(weights)
            tape += itertools.chain(*matrices)
            y = times_weights(product, x.cast or product.cast_input(x.values), matrices, 1, bias)
        else:
            tape += weights
            y = self._times_decoded(x.values, weights, bias, is_generating)
        if self._adapters is not None:
            self._adapters.add(y, x.values, params[2 * count :], tape)
        return y

    def input_gradient(self, grad: Rows, tape: list[Any]) -> tuple[Tensor, Any]:
        """Also returns what `gradients` needs."""
        product, adapters = self._product, self._adapters
        of_adapters = [] if adapters is None else _popped(tape, adapters.saved_count)
        saved = _popped(tape, self._count * (1 if product is None else 3))
        if product is not None:
            grad = grad if grad.cast else Rows(grad.values, product.cast_grad(grad.values))
            of_x = times_weights(product, grad.cast, [*map(Matrix, saved[::3], saved[1::3], saved[2::3])], 0)
        else:
            first, *others = self._columns(grad.values)
            of_x = torch.mm(first, self._decoded(0, saved[0]))
            for index, part in enumerate(others, 1):
                of_x.addmm_(part, self._decoded(index, saved[index]))
        return of_x, (grad, adapters and adapters.add_to_gradient(of_x, grad.values, of_adapters))

    def gradients(self, state: Any, x: Rows) -> list[Any]:
        """Of its parameters."""
        (grad, of_adapters), count, product = state, self._count, self._product
        grads: list[Any] = [None] * self.param_count
        if self._trains and product is not None:
            cast = x.cast or product.cast_input(x.values)
            grads[:count] = weight_gradients(product, grad.cast.over_tokens, cast.over_tokens)
        elif self._trains:
            grads[:count] = torch.mm(grad.values.t(), x.values).split_with_sizes(self._rows)
        if self._trains_biases:
            grads[count : 2 * count] = grad.values.sum(0).split_with_sizes(self._rows)
        if self._adapters is not None and self._trains_adapters:
            grads[2 * count :] = self._adapters.gradients(grad.values, x.values, of_adapters)
        return grads

    def _times_decoded(self, x: Tensor, weights: Sequence[Any], bias: Tensor | None, is_generating: bool) -> Tensor:
        if is_generating and self._takes_one_launch and (y := times_encoded(x, weights, bias, self._rows)) is not None:
            return y
        y = x.new_empty(x.shape[0], self.outputs)
        for index, part in enumerate(self._columns(y)):
            torch.mm(x, self._decoded(index, weights[index]).t(), out=part)
        return y if bias is None else y.add_(bias)

    def _columns(self, joined: Tensor) -> Sequence[Tensor]:
        return (joined,) if self._count == 1 else joined.split_with_sizes(self._rows, 1)

    def _decoded(self, index: int, weight: Tensor) -> Tensor:
        """Each pass decodes for itself, so that no copy is kept between them."""
        if isinstance(weight, ByteBacked):
            return weight.decoded().to(self.dtype)
        cast = self._casts[index]
        return with_values(weight).to(self.dtype) if cast is None else cast.decoded(weight, self.dtype)


def _popped(tape: list[Any], count: int) -> list[Any]:
    saved = tape[-count:]
    del tape[-count:]
    return saved


def _check_shapes(layers: Sequence[LinearForm], params: Sequence[Any], inputs: int) -> None:
    """A parameter may have been replaced since the layer was read, as by pruning."""
    rows = [layer.base.out_features for layer in layers]
    has_biases = params[len(layers)] is not None
    adapted = [(layer.adapter.down.out_features, layer.base.out_features) for layer in layers if layer.adapter]
    expected: list[Any] = [(count, inputs) for count in rows] + [(count,) if has_biases else None for count in rows]
    expected += [(rank, inputs) for rank, _ in adapted] + [(count, rank) for rank, count in adapted]
    if [None if each is None else each.shape for each in params] != expected:
        raise Unreadable("parameters of other shapes than its layers have")
