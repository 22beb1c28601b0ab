"""The LoRA adapters of one product's weights, as one pair of thin products in the dtype of the activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.compute.decoders.linears import LinearForm

_dropped_again = torch.ops.aten.native_dropout_backward.default


class Adapters:
    """Its parameters are the matrices that go down to the rank, followed by those that go up again."""

    def __init__(
        self, layers: Sequence[LinearForm], rows: Sequence[int], params: Sequence[Tensor], like: Tensor
    ) -> None:
        adapters = [layer.adapter for layer in layers if layer.adapter]
        self._count = len(adapters)
        self._ranks = [down.shape[0] for down in params[: self._count]]
        self._dtype = like.dtype
        self._rows = list(rows)
        self._dropouts = [each.dropout for each in adapters] if any(each.dropout for each in adapters) else []
        self.saved_count = len(self._dropouts) + 3
        scalings = [
            like.new_full((rank, 1), each.scaling, dtype=torch.float32)
            for each, rank in zip(adapters, self._ranks, strict=True)
        ]
        self._scalings = torch.cat(scalings)
        self._adapted = [index for index, layer in enumerate(layers) if layer.adapter]
        self._no_blocks = [params[0].new_empty(count, 0) for count in rows]

    def add(self, y: Tensor, x: Tensor, params: Sequence[Tensor], tape: list[Any]) -> None:
        downs = params[0] if self._count == 1 else torch.cat(params[: self._count])  # type: ignore[arg-type]
        down = torch.mul(downs, self._scalings, out=x.new_empty(downs.shape))
        blocks = self._no_blocks.copy()
        for index, block in zip(self._adapted, params[self._count :], strict=True):
            blocks[index] = block
        up = (blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)).to(self._dtype)
        if self._dropouts:  # each adapter has a mask of its own
            parts = []
            for probability, matrix in zip(self._dropouts, down.split(self._ranks), strict=True):
                dropped, mask = torch.native_dropout(x, probability, True)
                parts.append(torch.mm(dropped, matrix.t()))
                tape.append(mask)
            inner = torch.cat(parts, 1)
        else:
            inner = torch.mm(x, down.t())
        y.addmm_(inner, up.t())
        tape += inner, down, up

    def add_to_gradient(self, of_x: Tensor, grad: Tensor, saved: list[Tensor]) -> tuple[Any, ...]:
        """`saved` is what `add` put on the tape. Returns what `gradients` needs."""
        *masks, inner, down, up = saved
        of_inner = torch.mm(grad, up)
        if not masks:
            of_x.addmm_(of_inner, down)
        for part, matrix, mask, kept in self._with_dropout(of_inner, masks, down):
            of_x.addcmul_(torch.mm(part, matrix), mask, value=kept)
        return inner, of_inner, masks, down

    def gradients(self, grad: Tensor, x: Tensor, state: tuple[Any, ...]) -> list[Tensor]:
        inner, of_inner, masks, down = state
        if masks:
            parts = self._with_dropout(of_inner, masks, down)
            of_down = torch.cat([torch.mm(part.t(), _dropped_again(x, mask, kept)) for part, _, mask, kept in parts])
        else:
            of_down = torch.mm(of_inner.t(), x)
        by_layer, start, of_ups = torch.mm(grad.t(), inner).split_with_sizes(self._rows), 0, []
        for index, rank in zip(self._adapted, self._ranks, strict=True):
            of_ups.append(by_layer[index].narrow(1, start, rank))
            start += rank
        return [*(of_down * self._scalings).split_with_sizes(self._ranks), *of_ups]

    def _with_dropout(self, of_inner: Tensor, masks: list[Tensor], down: Tensor) -> list[tuple[Any, ...]]:
        """For each adapter: its part of `of_inner` and of `down`, its mask, and the factor of what the mask keeps."""
        if not masks:
            return []
        factors = [0 if probability == 1 else 1 / (1 - probability) for probability in self._dropouts]
        return [*zip(of_inner.split(self._ranks, 1), down.split(self._ranks), masks, factors, strict=True)]
