"""Routing, and the grouped GEMMs, against their definitions."""

import itertools
import random

import numpy as np
import oracle
import oracle_products
import pytest
import samples
import torch
from oracle_products import assert_is_product, per_token, value_of

import mxshard as mx
from mxshard.formats.gates import Gate
from mxshard.tensors import grouped, routing


def random_choices(seed):
    """Skipped pairs and empty experts, or every pair with one expert."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    experts, shape = rng.randint(1, 5), (rng.randint(1, 90), rng.randint(1, 4))
    index = torch.randint(-1, experts + 2, shape, generator=generator, dtype=(torch.int64, torch.int32)[seed % 2])
    return experts, index.fill_(experts - 1) if seed % 3 == 2 else index.masked_fill_(index == 1, 0)


@pytest.mark.parametrize("seed", range(4))
def test_tokens_go_to_their_rows_and_back(device, seed):
    experts, index = random_choices(seed)
    of_experts, top = oracle_products.rows_of_experts(index, experts), index.shape[1]
    rows = list(itertools.chain(*of_experts))
    ends, pair_of_row, row_of_pair = routing.route(index.to(device), experts)
    assert ends.tolist() == list(itertools.accumulate(map(len, of_experts)))
    assert pair_of_row.tolist() == [token * top + choice for token, choice in rows] + [-1] * (index.numel() - len(rows))
    expected = [rows.index(pair) if pair in rows else -1 for pair in itertools.product(*map(range, index.shape))]
    assert row_of_pair.flatten().tolist() == expected

    x = samples.weight((len(index), 16 * (3 + 31 * seed)), samples.DTYPES[seed % 3], seed)
    of_tokens, codes, scales = routing.cast_to_rows(x.to(device), row_of_pair)
    (data, expected_scales), tokens = per_token(x), [token for token, _ in rows]
    np.testing.assert_array_equal(oracle.raw(of_tokens), data, strict=True)
    np.testing.assert_array_equal(oracle.raw(codes)[: len(rows)], data[tokens], strict=True)
    np.testing.assert_array_equal(oracle.values(scales)[: len(rows)], expected_scales[tokens], strict=True)

    results, sums = samples.weight(codes.shape, x.dtype, seed), torch.zeros(x.shape)
    results[len(rows) :] = torch.nan
    for token, choice in sorted(rows):
        sums[token] += results[rows.index((token, choice))]
    oracle.assert_same_bits(routing.sum_rows(results.to(device), row_of_pair, x.dtype), sums.to(x.dtype))


def test_many_pairs_keep_their_order(device):
    index = torch.randint(3, (9000, 4), generator=torch.Generator().manual_seed(0))
    _, pair_of_row, _ = routing.route(index.to(device), 3)
    assert pair_of_row.tolist() == np.argsort(index.flatten().numpy(), kind="stable").tolist()


@pytest.mark.parametrize(
    "gate", [Gate("silu"), Gate("gelu_tanh", limit=1.5), Gate("silu", 1.702, 1.5, 1, True), Gate("silu", 2, 0, 0, True)]
)
@pytest.mark.parametrize("cols", [400, 2048])
@pytest.mark.usefixtures("two_programs_in_turn")
def test_a_gate_and_its_derivatives_with_the_routers_weights(device, gate, cols):
    """An exponential differs in its last bits between libraries, so a value on a tie may take either neighbour."""
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 2 * cols), (6, cols), (3, 2)
    hidden, grad, weights = (torch.randn(each, generator=generator).bfloat16() for each in shapes)
    hidden[0, :4], hidden[5], pairs = 1.5, torch.nan, torch.tensor([4, 0, 5, 2, 1, -1], dtype=torch.int32)
    routed = gate, pairs.to(device), weights.to(device, torch.float32)

    def assert_is_weighted_cast(cast, expected):
        data, expected_scales = per_token(expected)
        expected_scales *= oracle.values(weights.view(-1, 1)[pairs[:5]])
        np.testing.assert_allclose(oracle.values(cast.scales[:5]), expected_scales, 1e-5)
        ours, theirs = value_of(oracle.raw(cast.codes[:5]), 1), value_of(data, 1)
        assert (ours != theirs).double().mean() < 2e-3 and (abs(ours - theirs) <= abs(theirs) / 8 + 2**-9).all()

    activated, kept = routing.cast_weighted(hidden.to(device), *routed, True)
    activated_exactly = oracle_products.gated(hidden[:5].double(), gate)
    assert_is_weighted_cast(activated, activated_exactly)
    data, scales = per_token(hidden[:5])
    np.testing.assert_array_equal(oracle.raw(kept.codes[:5]), data, strict=True)
    np.testing.assert_array_equal(oracle.values(kept.scales[:5]), scales, strict=True)
    assert_is_weighted_cast(routing.cast_weighted(hidden.to(device), *routed, False)[0], activated_exactly)

    exact = value_of(data, scales).float().double().requires_grad_()
    product = oracle_products.gated(exact, gate)
    slopes = torch.autograd.grad(product, exact, grad[:5].double())[0]
    sums = torch.zeros(6).index_put_((pairs[:5],), (product.detach() * grad[:5]).sum(1).float())
    for casts_product in (False, True):
        cast, again, of_weights = routing.cast_weighted_derivative(kept, grad.to(device), *routed, casts_product)
        assert_is_weighted_cast(cast, slopes)
        torch.testing.assert_close(of_weights.cpu(), sums.view(3, 2), atol=1e-4, rtol=1e-5)
    assert_is_weighted_cast(again, product)


def plane_of(stack, device):
    return [torch.from_numpy(each).contiguous().to(device) for each in oracle.quantize(stack, "square", mx.SQUARE)]


def cast_on(device, x):
    codes, scales = (torch.from_numpy(each).to(device) for each in per_token(x))
    return codes.view(torch.float8_e4m3fn), scales.masked_fill(x[:, :1].isnan().to(device), torch.nan)


COUNTS = [(130, 0, 7, 256), (0, 0, 300), (1,), (5, 0), (0, 0), (40, 129, 3)]


@pytest.mark.parametrize("seed", range(len(COUNTS)))
def test_the_three_products_of_a_stack(device, seed):
    """Rows past the last group hold NaN, and one matrix is far smaller than the others."""
    rng, counts, summed_dim, dtype = random.Random(seed), COUNTS[seed], seed % 2, samples.DTYPES[seed % 3]
    sides, ends = [16 * rng.randint(2, 19) for _ in range(2)], list(itertools.accumulate(counts))
    generator = torch.Generator().manual_seed(seed)
    stack, bias = (torch.randn(len(counts), *each, generator=generator) for each in (sides, [sides[1 - summed_dim]]))
    stack[0] *= 2.0**-20 if dtype != torch.float16 else 1
    stack[-1, :32, :32] *= 2.0**-12
    x, grad = (torch.randn(ends[-1] + 9, sides[dim], generator=generator) for dim in (summed_dim, 1 - summed_dim))
    grad[::3] /= 50
    x[ends[-1] :] = grad[ends[-1] :] = torch.nan
    tables = grouped.tile_groups(torch.tensor(ends, dtype=torch.int32, device=device), len(x))
    plane, casts = plane_of(stack, device), [cast_on(device, each) for each in (x, grad)]

    y = grouped.multiply_groups(*casts[0], *plane, summed_dim, bias.to(device), *tables, dtype)
    grad_x = grouped.multiply_groups(*casts[1], *plane, 1 - summed_dim, None, *tables, dtype)
    grad_stack = grouped.stack_gradient(*casts[1], None, *casts[0], None, *tables, summed_dim, dtype)
    shifted, scale_bytes = grouped.shift_stack(*plane, tables[0], summed_dim)
    largest, factors = grouped.scale_groups(casts[1][1], casts[0][1], tables[0])
    transposed = oracle.raw(grouped.transpose_groups(casts[1][0], None, factors, *tables))
    first_tile = 0
    for group, (count, end) in enumerate(zip(counts, ends, strict=True)):
        if not count:
            assert not grad_stack[group].any()
            continue
        rows, (data, scale) = slice(end - count, end), oracle_products.shifted(stack[group])
        data, of_x, of_grad = data if summed_dim else data.T, per_token(x[rows]), per_token(grad[rows])
        np.testing.assert_array_equal(oracle.raw(shifted[group]), data, strict=True)
        expected, expected_largest = oracle_products.over_a_group(*of_grad, of_x[1])
        assert (oracle.POWERS[scale_bytes[group].item()], largest[group].item()) == (scale, expected_largest)
        for top in range(0, count, 128):
            tile = np.pad(part := expected[top : top + 128], ((0, 128 - len(part)), (0, 0)))
            np.testing.assert_array_equal(transposed[first_tile], tile.T, strict=True)
            first_tile += 1
        assert_is_product(y[rows], value_of(*of_x), value_of(data, scale).T, bias[group].double())
        assert_is_product(grad_x[rows], value_of(*of_grad), value_of(data, scale))
        own = grad_stack[group] if summed_dim else grad_stack[group].T
        assert_is_product(own, *oracle_products.gradient_operands(of_grad, of_x))


@pytest.mark.parametrize(("summed_dim", "sides"), [(1, (48, 1040)), (0, (272, 80))])
def test_a_few_pairs_times_their_decoded_matrices(device, summed_dim, sides):
    stack, x = samples.weight((3, *sides), torch.float32), samples.weight((2, sides[summed_dim]), torch.bfloat16, 1)
    decoded, index = (
        oracle.round_trip(stack, "square", mx.SQUARE, torch.float32).double(),
        torch.tensor([[2, 3], [1, 2]]),
    )
    y = routing.multiply_pairs(x.to(device), plane_of(stack, device), summed_dim, None, index.to(device), torch.float32)
    assert not y[1].any()
    for pair, expert in ((0, 2), (2, 1), (3, 2)):
        assert_is_product(
            y[pair, None].cpu(), x[pair // 2, None].double(), decoded[expert].T if summed_dim else decoded[expert]
        )


def test_a_long_sum_of_like_terms_does_not_stall(device):
    """Hopper's tensor cores alone would lose over half of it: they cut off each term at the sum's 14th bit."""
    rows = 1 << 17 if device.type == "cuda" else 4500
    x, grad = (torch.rand(rows, 32, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
    tables = grouped.tile_groups(torch.tensor([0, rows], dtype=torch.int32, device=device), rows)
    casts = [each for part in (grad, x) for each in (*cast_on(device, part), None)]
    exact = torch.mm(*oracle_products.gradient_operands(per_token(grad), per_token(x)))
    error = grouped.stack_gradient(*casts, *tables, 1, torch.float32)[1].cpu() / exact - 1
    assert error.abs().max() < (0.06 if device.type == "cuda" else 1e-5)


def test_ends_that_are_out_of_order_or_range_stay_inside_the_rows(kernel_device):
    ends = torch.tensor([900, 0, -5, 10**9, 0, 900], dtype=torch.int32, device=kernel_device)
    groups, tiles = grouped.tile_groups(ends, 300)
    assert 0 <= groups.min() and groups[:, :2].max() <= 300 and groups[:, 2:].max() <= len(tiles)
    assert 0 <= tiles[: groups[-1, 3]].min() and tiles[: groups[-1, 3]].max() <= 300


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_past_2_to_the_31():
    """Rows, and a stack, of more than 2^31 elements: the last expert's results are those that it has alone."""
    tokens, top, width, experts = 33000, 8, 8192, 33
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
    codes = torch.randint(0x70, (experts, width, width), device="cuda", dtype=torch.uint8)
    grid = torch.full((experts, width // 32, width // 32), 110, device="cuda", dtype=torch.uint8)

    def results(index, codes, grid):
        ends, pairs, rows = routing.route(index, len(codes))
        tables, (of_tokens, *cast) = grouped.tile_groups(ends, len(pairs)), routing.cast_to_rows(x, rows)
        last, found = slice(ends[-1] - 200, ends[-1]), []
        for summed_dim in (0, 1):
            y = grouped.multiply_groups(*cast, codes, grid, summed_dim, None, *tables, x.dtype)
            found += y[last].clone(), routing.sum_rows(y, rows, x.dtype)[-25:].clone()
            found.append(
                routing.cast_weighted(y, Gate("silu"), pairs, x[:, :top], True)[1].codes[last].view(torch.uint8).clone()
            )
            del y
        gradient = grouped.stack_gradient(*cast, None, of_tokens, cast[1], pairs, *tables, 1, x.dtype)
        return [*found, gradient[-1].clone()]

    index = torch.randint(experts - 1, (tokens, top), device="cuda")
    index[-25:] = experts - 1
    alone = results(index - (experts - 1), codes[-1:], grid[-1:])
    for ours, expected in zip(results(index, codes, grid), alone, strict=True):
        assert torch.equal(ours, expected) and ours.any()
