"""The kernels around a gather and an FP8 GEMM, on one 16384×6144 matrix; and a matrix with ragged rows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import mxshard as mx
from benchmarks.matrix import COLS, ROWS, SIZE, written
from benchmarks.peers import Peers, check_bytes, check_whole
from benchmarks.timing import Call, Row, row
from mxshard.formats.chunks import Chunks
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.formats.gates import Gate
from mxshard.formats.layers import Heads, Norm
from mxshard.fsdp.private.copy_in import pack_gradients
from mxshard.sharded.gradient_packets import PartLayout, Piece, cast_parts, sum_parts
from mxshard.sharded.packet import pack_evenly
from mxshard.sharded.unpack import Unpacker
from mxshard.tensors import activations as passes
from mxshard.tensors import grouped, routing
from mxshard.tensors.cross_entropy import token_loss_gradient, token_losses
from mxshard.tensors.operands import Matrix, cast_tokens, largest_scale, shift_weights, transpose_tokens

LAYER_TOKENS = 16384
# The width, the inner width and the heads of queries.
LAYERS = {"Qwen3-8B": (4096, 12288, 32), "Qwen3-1.7B": (2048, 6144, 16), "Qwen3-32B": (5120, 25600, 64)}


def unpacking(data: Tensor, scales: Tensor, bandwidth: float) -> Iterator[Row]:
    packing = pack_evenly([Chunks((ROWS, COLS), 0, 8)], mx.SQUARE.formats)
    (place,), packets = packing.places, data.new_zeros(8, packing.size)
    packets[:, place.data :] = data.view(8, -1)
    packets[:, place.scales :][:, : place.scales_in_part] = scales.view(8, -1)
    plane = mx.Plane(data.view(torch.float8_e4m3fn), scales.view(torch.float8_e8m0fnu), "square")
    for name, expected in (("decoded", plane.dequantize(torch.bfloat16)), ("as a plane", data)):
        unpacker = Unpacker(packing.places, expected.dtype, data.device, [(0,)])
        out, ready = expected.new_empty(unpacker.size), torch.empty_like(plane.data).view(-1)
        for also, prepared in (("", ()), (", and ready", (ready, 1, 1)), (", and transposed", (ready, 1, 0))):
            call = partial(unpacker, packets, mx.SQUARE, out, *prepared)
            call()
            check_bytes(f"unpacking {name}", out[unpacker.slots[0].elements :][:SIZE], expected)
            moved = SIZE * (1 + expected.itemsize + bool(prepared))
            yield row(f"unpack from 8 ranks: {name}{also}", call, moved, bandwidth)


def shifts(data: Tensor, scales: Tensor, bandwidth: float) -> Iterator[Row]:
    largest = largest_scale(scales)
    decoded = mx.Plane.of_bytes(data, scales, SQUARE_FORMAT).dequantize(torch.bfloat16)
    expected = shift_weights([Matrix(data.cpu(), scales.cpu(), largest.cpu())], 1, largest.cpu()).codes.T
    weights = {"plane": (data, scales, largest), "BF16 weight": (decoded, None, 448 * largest)}
    weights["FP32 weight"] = decoded.float(), None, 448 * largest
    for name, weight in weights.items():
        for transpose in (False, True):
            call = partial(shift_weights, [Matrix(*weight)], int(not transpose), largest)
            check_bytes("the shift against the torch path", call()[0] if transpose else call()[0].T, expected)
            moved = SIZE * (1 + weight[0].itemsize)
            yield row(f"shift a {name} to one scale{', transposed' * transpose}", call, moved, bandwidth)


def activations(x: Tensor, bandwidth: float) -> Iterator[Row]:
    cast = cast_tokens(x)
    check_bytes("tokens against the torch path", cast[0][:64], cast_tokens(x[:64].cpu())[0])
    yield row("cast tokens", partial(cast_tokens, x), 3 * SIZE, bandwidth)
    hidden = torch.cat([x, x.flip(0)], 1)
    for name, grad, moved in (("SwiGLU", None, 5), ("SwiGLU's derivative", x, 8)):
        yield row(f"cast {name}", partial(cast_tokens, hidden, grad, Gate("silu")), moved * SIZE, bandwidth)
    call = partial(transpose_tokens, *cast, *cast_tokens(x.flip(0)))
    yield row("transpose two operands", call, 4 * SIZE, bandwidth)


def passes_of_a_layer(width: int, inner: int, queries: int) -> Iterator[tuple[str, Call, int]]:
    """Those of a Qwen3 layer that trains in FP8, and the bytes that each must move."""
    norm = Norm(1e-6, 0.0)
    cast = passes.Wanted(cast=True)
    gate = Gate("silu")
    heads = Heads(queries, 8, 128, 128, 128, norm, norm)
    x, delta, residual, hidden, grad, joined, table = (
        torch.randn(LAYER_TOKENS, cols, device="cuda", dtype=torch.bfloat16)
        for cols in (width, width, width, 2 * inner, inner, sum(heads.widths), heads.size)
    )
    yield "norm", partial(passes.add_and_normalize, x, None, 1.0, x[0], norm, cast), 3 * x.numel()
    yield "sum and norm", partial(passes.add_and_normalize, x, delta, 1.0, x[0], norm, cast), 7 * x.numel()
    derivative: Call = partial(passes.norm_derivative, delta, x, x[0], norm, residual, 1.0, cast, True)
    yield "norm's derivative", derivative, 9 * x.numel()

    rotation = joined, table[0], table[1], table, table.flip(0), heads
    rotate = partial(passes.rotate, *rotation, LAYER_TOKENS)
    of_q_and_k = LAYER_TOKENS * sum(heads.widths[:2])
    yield "rotation", rotate, 4 * of_q_and_k + 2 * table.nbytes
    derivative = partial(passes.rotation_derivative, [each.clone() for each in rotate()], *rotation, cast, True)
    yield "rotation's derivative", derivative, 3 * joined.numel() + 2 * of_q_and_k + 2 * table.nbytes

    _, kept = passes.activate(hidden, gate, cast, True)
    assert kept is not None
    yield "activation", partial(passes.activate, hidden, gate, cast, True), 7 * grad.numel()
    derivative = partial(passes.activation_derivative, grad, *kept, gate, cast, cast)
    yield "activation's derivative", derivative, 7 * grad.numel()


def layers(bandwidth: float) -> Iterator[Row]:
    for model, sizes in LAYERS.items():
        for name, call, moved in passes_of_a_layer(*sizes):
            yield row(f"{model}: {name}", call, moved, bandwidth)


def experts(x: Tensor, bandwidth: float) -> Iterator[Row]:
    """`x` as 49,152 tokens that each choose two of 48 experts, and four times over as a stack of those."""
    x, stack = x.view(-1, 2048), mx.quantize(x.view(48, -1, 2048).repeat(1, 4, 1), mx.SQUARE).planes["square"].bytes()
    weights, index = torch.rand(len(x), 48, device=x.device).topk(2)
    ends, pairs, rows = routing.route(index, 48)
    tables, (_, codes, scales) = grouped.tile_groups(ends, len(pairs)), routing.cast_to_rows(x, rows)
    hidden, factors = x.repeat(2, 1), grouped.scale_groups(scales, scales, tables[0])[1]
    grad = hidden[:, :1024].contiguous()
    for name, gate in (("SwiGLU", Gate("silu")), ("gpt-oss's gate", Gate("silu", 1.702, 7, 1, is_interleaved=True))):
        forward = partial(routing.cast_weighted, hidden, gate, pairs, weights, True)
        backward = partial(routing.cast_weighted_derivative, forward()[1], grad, gate, pairs, weights, True)
        yield row(f"cast rows' {name}, and its input", forward, 7 * SIZE, bandwidth)
        yield row(f"cast the derivative of rows' {name}", backward, 7 * SIZE, bandwidth)
    for name, call, moved in (
        ("cast tokens, and copy them to their rows", partial(routing.cast_to_rows, x, rows), 6),
        ("sum each token's rows", partial(routing.sum_rows, hidden, rows, x.dtype), 6),
        ("shift a stack", partial(grouped.shift_stack, *stack, tables[0], 1), 8),
        ("shift a stack, transposed", partial(grouped.shift_stack, *stack, tables[0], 0), 8),
        ("transpose groups", partial(grouped.transpose_groups, codes, None, None, *tables), 4),
        ("transpose groups, rescaled", partial(grouped.transpose_groups, codes, None, factors, *tables), 4),
    ):
        yield row(name, call, moved * SIZE, bandwidth)


def gradients(bandwidth: float) -> Iterator[Row]:
    """Rank 1's two ends of a reduce-scatter. Behind a norm of 2 elements, no part is aligned."""
    for ranks, dtype, norm in (
        (8, torch.float32, 0),
        (8, torch.bfloat16, 0),
        (2, torch.float32, 0),
        (8, torch.float32, 2),
    ):
        length = 4 * SIZE // ranks
        layout = PartLayout([Piece(norm, False), Piece(length, True)])
        parts = torch.randn(ranks, 1, layout.length, device="cuda", dtype=dtype)
        packets, out = cast_parts(parts, 1, layout), parts.new_empty(1, layout.length)
        add_up = partial(sum_parts, parts, 1, packets, layout, out, 1.0, float(ranks))
        add_up()
        few, small, expected = (
            parts[..., -4096:].cpu(),
            PartLayout([Piece(4096, True)]),
            torch.empty(1, 4096, dtype=dtype),
        )
        sum_parts(few, 1, cast_parts(few, 1, small), small, expected, 1.0, float(ranks))
        check_bytes("gradients against the torch path", out[:, -4096:], expected)
        name = f"{ranks} ranks, {dtype}{', unaligned' * bool(norm)}".replace("torch.", "")
        cast = partial(cast_parts, parts, 1, layout)
        yield row(f"cast gradients: {name}", cast, (ranks - 1) * length * dtype.itemsize + packets.nbytes, bandwidth)
        yield row(f"sum gradients: {name}", add_up, 2 * length * dtype.itemsize + packets.nbytes, bandwidth)


def copy_in(x: Tensor, bandwidth: float) -> Iterator[Row]:
    """`x` as eight gradients, into the FP32 input of a reduce-scatter over 8 ranks."""
    grads, out = x.chunk(8), x.new_empty(8, SIZE // 8, dtype=torch.float32)
    theirs = partial(torch._chunk_cat, grads, 0, 8, out=torch.empty_like(out))
    (ours := partial(pack_gradients, grads, out, 8))()
    check_bytes("packed gradients against torch's", out, theirs())
    yield row("pack gradients", ours, 6 * SIZE, bandwidth)
    yield row("pack gradients, as FSDP2 does", theirs, 6 * SIZE, bandwidth)


def loss(bandwidth: float) -> Iterator[Row]:
    """4,096 tokens, with the vocabularies of Qwen3 and GPT-2."""
    for vocabulary in (151936, 50257):
        logits = torch.randn(4096, vocabulary, device="cuda", dtype=torch.bfloat16)
        labels = torch.randint(vocabulary, (4096,), device="cuda")
        forward = partial(token_losses, logits, labels, -100)
        losses, normalizers = forward()
        torch.testing.assert_close(losses, torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none"))
        backward = partial(token_loss_gradient, logits, labels, torch.ones_like(losses), normalizers, -100)
        yield row(f"loss over {vocabulary:,} logits", forward, logits.nbytes, bandwidth)
        yield row(f"its gradient over {vocabulary:,} logits", backward, 2 * logits.nbytes, bandwidth)


def ragged(bandwidth: float) -> Iterator[Row]:
    x = torch.randn(ROWS, COLS + 3, device="cuda")
    for dtype, recipe in ((torch.float32, mx.Recipe()), (torch.float32, mx.SQUARE), (torch.bfloat16, mx.Recipe())):
        call = partial(mx.quantize, x.to(dtype), recipe)
        check_whole(call.args[0], call(), recipe)
        name = f"quantize, ragged: {dtype}, {'+'.join(recipe.planes)}".replace("torch.", "")
        yield row(name, call, x.numel() * (dtype.itemsize + written(recipe)), bandwidth)
    decode = partial(mx.quantize(x, mx.SQUARE).dequantize, torch.bfloat16)
    yield row("dequantize, ragged: square", decode, 3 * x.numel(), bandwidth)


def run(bandwidth: float, _: Peers) -> Iterator[Row]:
    x = torch.randn(ROWS, COLS, device="cuda", dtype=torch.bfloat16)
    plane = mx.quantize(x, mx.SQUARE).planes["square"]
    data, scales = plane.data.view(torch.uint8), plane.scales.view(torch.uint8)
    yield from unpacking(data, scales, bandwidth)
    yield from shifts(data, scales, bandwidth)
    yield from activations(x, bandwidth)
    yield from layers(bandwidth)
    yield from experts(x, bandwidth)
    yield from copy_in(x, bandwidth)
    yield from gradients(bandwidth)
    yield from loss(bandwidth)
    yield from ragged(bandwidth)
