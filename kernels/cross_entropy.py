"""The cross entropy of each row of logits, and its gradient. Each reads the logits once, in their own dtype.

A row is a body of aligned 16-byte vectors and a few elements at each edge, so any vocabulary gets vector accesses.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from mxshard.formats.recipe import SQUARE
from mxshard.kernels import formats
from mxshard.kernels.launcher import format_of, launch

_WARPS = 8
_LANES = 1024  # the vectors that a program loads at a time: four for each thread


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _split_row(start: tl.tensor, vocabulary: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The body's offset in the tensor, its first column and its count of vectors; then the columns of the edges."""
    body = (start + VECTOR - 1) // VECTOR * VECTOR
    first_column = tl.minimum((body - start).to(tl.int32), vocabulary)
    vectors = (vocabulary - first_column) // VECTOR
    edge = tl.arange(0, 2 * VECTOR)
    return body, first_column, vectors, tl.where(edge < first_column, edge, edge + vectors * VECTOR)


@triton.jit
def _load_vectors(
    body: tl.tensor, first: tl.tensor, vectors: tl.tensor, LANES: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    lane = first + tl.arange(0, LANES)[:, None]
    return tl.load(body + (lane * VECTOR + tl.arange(0, VECTOR)[None, :]), lane < vectors, other=0.0)


@triton.jit(do_not_specialize=["vocabulary", "ignored"])
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    normalizers: tl.tensor,
    vocabulary: tl.tensor,
    ignored: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = row * vocabulary
    body, _, vectors, edge = _split_row(start, vocabulary, VECTOR)
    label = tl.load(labels + row)
    is_counted = label != ignored
    is_valid = (label >= 0) & (label < vocabulary)
    of_label = formats.widen(tl.load(logits + start + label, is_valid, other=0.0))
    of_edge = formats.widen(tl.load(logits + start + edge, edge < vocabulary, other=0.0))
    of_edge = tl.where(edge < vocabulary, of_edge, float("-inf"))

    # Each lane has its own maximum, so threads exchange nothing in the loop. It is finite, or -inf would give NaN.
    maxima = tl.full((LANES,), -3.4028234663852886e38, tl.float32)
    sums = tl.zeros((LANES,), tl.float32)
    done = tl.where(is_counted, 0, vectors)
    ahead = _load_vectors(logits + body, done, vectors, LANES, VECTOR)
    while done < vectors:
        x = formats.widen(ahead)
        # Loading a turn ahead keeps all of a thread's vectors in flight. ptxas would wait for them one by one.
        ahead = _load_vectors(logits + body, done + LANES, vectors, LANES, VECTOR)
        inside = done + tl.arange(0, LANES) < vectors
        larger = tl.where(inside, tl.maximum(maxima, tl.max(x, 1)), maxima)
        sums = sums * _exp(maxima - larger) + tl.where(inside, tl.sum(_exp(x - larger[:, None]), 1), 0.0)
        maxima = larger
        done += LANES

    maximum = tl.maximum(tl.max(maxima, 0), tl.max(of_edge, 0))
    total = tl.sum(sums * _exp(maxima - maximum), 0) + tl.sum(_exp(of_edge - maximum), 0)
    total = tl.where(is_valid, total, float("nan"))
    tl.store(losses + row, tl.where(is_counted, maximum - of_label + tl.log(total), 0.0))
    tl.store(normalizers + 2 * row, tl.where(is_counted, maximum, 0.0))
    tl.store(normalizers + 2 * row + 1, tl.where(is_counted, total, 1.0))


@triton.jit
def _gradient(
    x: tl.tensor, is_label: tl.tensor, maximum: tl.tensor, total: tl.tensor, weight: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    probability = _exp(formats.widen(x) - maximum) * (1.0 / total)
    return formats.narrow(tl.where(is_label, probability - 1.0, probability) * weight, x.dtype, FORMAT.native)


@triton.jit(do_not_specialize=["vocabulary", "ignored"])
def cross_entropy_gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    normalizers: tl.tensor,
    out: tl.tensor,
    vocabulary: tl.tensor,
    ignored: tl.tensor,
    FORMAT: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = row * vocabulary
    body, first_column, vectors, edge = _split_row(start, vocabulary, VECTOR)
    label = tl.load(labels + row)
    is_counted = label != ignored
    weight = tl.where(is_counted, tl.load(weights + row), 0.0)
    maximum = tl.load(normalizers + 2 * row)
    total = tl.load(normalizers + 2 * row + 1)

    of_edge = tl.load(logits + start + edge, edge < tl.where(is_counted, vocabulary, 0), other=0.0)
    tl.store(out + start + edge, _gradient(of_edge, edge == label, maximum, total, weight, FORMAT), edge < vocabulary)
    label_in_body = label.to(tl.int32) - first_column
    done = tl.zeros_like(vectors)
    while done < vectors:
        lane = done + tl.arange(0, LANES)[:, None]
        index = lane * VECTOR + tl.arange(0, VECTOR)[None, :]
        x = _load_vectors(logits + body, done, tl.where(is_counted, vectors, 0), LANES, VECTOR)
        gradient = _gradient(x, index == label_in_body, maximum, total, weight, FORMAT)
        tl.store(out + body + index, gradient, lane < vectors)
        done += LANES


def _run(kernel: Any, logits: torch.Tensor, *others: torch.Tensor, ignored: int, **constants: Any) -> None:
    rows, vocabulary = logits.shape
    constants.update(LANES=_LANES, VECTOR=16 // logits.itemsize)
    launch(kernel, (rows,), logits.device, logits, *others, vocabulary, ignored, warps=_WARPS, **constants)


def forward(
    logits: torch.Tensor, labels: torch.Tensor, losses: torch.Tensor, normalizers: torch.Tensor, ignored: int
) -> None:
    _run(cross_entropy_kernel, logits, labels, losses, normalizers, ignored=ignored)


def backward(
    logits: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
    normalizers: torch.Tensor,
    out: torch.Tensor,
    ignored: int,
) -> None:
    format = format_of(SQUARE, logits.device)  # only for how the device rounds to BF16
    _run(cross_entropy_gradient_kernel, logits, labels, weights, normalizers, out, ignored=ignored, FORMAT=format)
