"""The passes between a decoder layer's products, on both paths, against transformers' formulas in float64."""

import itertools

import numpy as np
import oracle
import oracle_products
import pytest
import torch
from oracle_products import per_token, value_of
from torch import bfloat16, float16, float32
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.phi3 import modeling_phi3

from mxshard.formats.gates import Gate
from mxshard.formats.layers import Heads, Norm
from mxshard.kernels.launcher import Prepared
from mxshard.tensors import activations
from mxshard.tensors.activations import NOTHING, Wanted

pytestmark = pytest.mark.usefixtures("two_programs_in_turn")

PLAIN, GEMMA = Norm(1e-5, 0.0), Norm(1e-2, 1.0)
CAST, BOTH = Wanted(cast=True), Wanted(bfloat16, True)
SILU, GPT_OSS = Gate("silu"), Gate("silu", 1.702, 1.5, 1, True)


def on_a_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def buffers_of_launches():
    return {}


@pytest.fixture(autouse=True)
def _check_prepared_launches(monkeypatch, buffers_of_launches):
    """A GPU reuses the kernel that a launch first compiled. The interpreter would not notice other buffers."""
    torch.manual_seed(0)
    over = Prepared.over

    def checked(launch, programs, *buffers, **numbers):
        dtypes = [None if each is None else each.dtype for each in buffers]
        assert buffers_of_launches.setdefault(launch, dtypes) == dtypes
        assert not any(each.data_ptr() % 16 for each in buffers if each is not None)
        over(launch, programs, *buffers, **numbers)

    monkeypatch.setattr(Prepared, "over", checked)


def randn(dtype, *shape):
    return None if dtype is None else torch.randn(shape).to(dtype)


def moved(device, *tensors, skip=0):
    """Each as a view that starts `skip` elements into its storage."""
    return [
        x if x is None else torch.cat([x.new_zeros(skip), x.flatten()]).to(device)[skip:].view_as(x) for x in tensors
    ]


def leaves(*tensors):
    return [None if x is None else x.double().requires_grad_() for x in tensors]


def assert_is_rounded(actual, exact, dtype):
    """But for one rounding to `dtype`, and FP32's error on the largest terms of a row."""
    assert actual.dtype == dtype and actual.shape == exact.shape
    limits, exact = torch.finfo(dtype), exact.detach()
    allowed = limits.eps / 2 * exact.abs().clamp(min=limits.tiny) + 1e-5 * exact.abs().amax(-1, keepdim=True)
    assert ((actual.cpu().double() - exact).abs() <= allowed).all()


def assert_has_forms(rows, exact, wanted):
    assert (rows.values is None, rows.cast is None) == (wanted.dtype is None, not wanted.cast)
    if wanted.dtype:
        assert_is_rounded(rows.values, exact, wanted.dtype)
    if wanted.cast:
        scales, exact = oracle.values(rows.cast.scales), exact.detach()
        np.testing.assert_allclose(scales, per_token(exact)[1], 2e-5, strict=True)
        error = (value_of(oracle.raw(rows.cast.codes), scales) - exact).abs()
        half_a_step = torch.exp2((exact.abs() / torch.from_numpy(scales)).nan_to_num().log2().floor().clamp(min=-6) - 4)
        assert (error <= (half_a_step + 448e-5) * torch.from_numpy(scales)).all()


def assert_is_exact_cast(cast, x):
    for ours, expected in zip((oracle.raw(cast.codes), oracle.values(cast.scales)), per_token(x), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)


def normalized(x, weight, norm):
    if weight is None:
        return x
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * (weight + norm.offset)


@pytest.mark.parametrize(("module", "norm"), [(LlamaRMSNorm, PLAIN), (Gemma3RMSNorm, GEMMA)])
def test_the_norm_is_that_of_transformers(device, module, norm):
    theirs, x = module(80, norm.eps).requires_grad_(False), torch.randn(3, 80) / 100
    x_there, weight = moved(device, x, theirs.weight.normal_())
    _, rows = activations.add_and_normalize(x_there, None, 1.0, weight, norm, Wanted(float32))
    assert_is_rounded(rows.values, theirs(x).double(), float32)


# The dtypes are those of the residual, of what is added to it, and of the weight.
@pytest.mark.parametrize(
    ("tokens", "width", "dtypes", "norm", "factor", "wanted"),
    [
        (5, 256, (bfloat16, bfloat16, bfloat16), PLAIN, 1.0, CAST),
        (5, 2880, (float32, bfloat16, float32), GEMMA, 0.22, BOTH),
        (3, 48, (float16, float16, float16), PLAIN, 0.22, Wanted(float16, True)),
        (3, 1001, (float32, None, bfloat16), GEMMA, 1.0, Wanted(float32)),
        (3, 7, (bfloat16, bfloat16, None), None, 0.5, Wanted(bfloat16)),
        (3, 96, (bfloat16, float32, float32), PLAIN, 1.0, NOTHING),
        (3, 12288, (bfloat16, bfloat16, bfloat16), GEMMA, 1.0, BOTH),
        *(on_a_gpu(70, width, (bfloat16,) * 3, PLAIN, 1.0, BOTH) for width in (4096, 5120, 8192, 16384)),
    ],
)
def test_a_sum_with_its_norm_and_their_derivative(device, tokens, width, dtypes, norm, factor, wanted):
    x, delta, weight = randn(dtypes[0], tokens, width), randn(dtypes[1], tokens, width), randn(dtypes[2], width)
    grad, residual = randn(dtypes[1] or float32, tokens, width), None if delta is None else randn(x.dtype, *x.shape)
    for each in (x, delta, grad, residual):
        if each is not None:
            each[1] = 0
    given = moved(device, x, delta, weight, grad, residual, skip=tokens % 2)
    summed, rows = activations.add_and_normalize(*given[:2], factor, given[2], norm, wanted)
    assert_is_rounded(summed, x.double() + (0 if delta is None else factor * delta.double()), x.dtype)
    exact_x, exact_weight = leaves(summed.cpu(), weight)
    assert_has_forms(rows, exact := normalized(exact_x, exact_weight, norm), wanted)

    exact.backward(grad.double())
    expected = exact_x.grad + (0 if residual is None else residual.double())
    for trains in (False, True):
        results = activations.norm_derivative(given[3], summed, given[2], norm, given[4], factor, wanted, trains)
        of_x, rows, of_weight = results
        assert_has_forms(rows, expected * factor, wanted)
        assert (of_x is None, of_weight is None) == (residual is None, weight is None or not trains)
        if of_x is not None:
            assert_is_rounded(of_x, expected, residual.dtype)
        if of_weight is not None:
            assert_is_rounded(of_weight, exact_weight.grad, of_weight.dtype)


@pytest.mark.parametrize("dtype", [float32, bfloat16, float16])
def test_without_a_norm_the_cast_is_exact(device, dtype):
    x = randn(dtype, 3, 400).index_fill(0, torch.tensor(1), 0)
    summed, rows = activations.add_and_normalize(x.to(device), x.flip(0).to(device), 1.0, None, None, CAST)
    oracle.assert_same_bits(summed, x + x.flip(0))
    assert_is_exact_cast(rows.cast, x + x.flip(0))
    assert_is_exact_cast(activations.norm_derivative(x.to(device), None, None, None, None, 1, CAST, False)[1].cast, x)
    assert_is_exact_cast(activations.in_forms(x.to(device), CAST).cast, x)


def rotated(joined, q_weight, k_weight, cos, sin, heads, length):
    parts = []
    for x, weight, norm in zip(
        joined.split(heads.widths, 1), (q_weight, k_weight, None), (heads.q_norm, heads.k_norm, None), strict=True
    ):
        x = normalized(x if heads.norms_span_all else x.unflatten(1, (-1, heads.size)), weight, norm)
        parts.append(x.reshape(len(joined) // length, length, -1, heads.size).transpose(1, 2))
    family = modeling_phi3 if heads.angles == heads.rotated else modeling_gpt_oss
    tables = [table.double().view(-1, length, heads.angles) for table in (cos, sin)]
    return *family.apply_rotary_pos_emb(*parts[:2], *tables), parts[2]


# The dtypes are those of the heads, and of the tables and weights.
@pytest.mark.parametrize(
    ("heads", "length", "shares_tables", "dtypes", "wanted"),
    [
        (Heads(4, 2, 128, 128, 128, PLAIN, PLAIN), 2, True, (bfloat16, bfloat16), CAST),
        (Heads(3, 1, 256, 256, 256, GEMMA, Norm(0.0, 1.0)), 2, False, (bfloat16, float32), BOTH),
        (Heads(6, 3, 80, 32, 32), 3, True, (float16, float16), Wanted(float16, True)),
        (Heads(5, 5, 96, 72, 72, PLAIN, GEMMA, True), 2, False, (float32, float32), Wanted(float32, True)),
        (Heads(8, 1, 64, 64, 32), 1, False, (bfloat16, bfloat16), Wanted(bfloat16)),
        (Heads(3, 3, 80, 80, 40, None, Norm(0.0, 0.0)), 1, True, (float32, bfloat16), CAST),
        (Heads(2, 1, 10, 6, 6, PLAIN, None), 2, True, (bfloat16, float32), Wanted(float32)),
        (Heads(7, 1, 11, 4, 4, PLAIN, PLAIN), 1, True, (bfloat16, bfloat16), Wanted(float32)),
        (Heads(28, 4, 128, 128, 128, PLAIN, PLAIN), 1, True, (bfloat16, float32), CAST),
        on_a_gpu(Heads(32, 8, 128, 128, 128, PLAIN, PLAIN), 35, True, (bfloat16, bfloat16), BOTH),
        on_a_gpu(Heads(128, 8, 128, 128, 128), 35, False, (bfloat16, bfloat16), CAST),
        on_a_gpu(Heads(40, 8, 128, 128, 128, PLAIN, PLAIN, True), 35, True, (bfloat16, float32), CAST),
        on_a_gpu(Heads(64, 8, 64, 64, 32), 35, True, (bfloat16, bfloat16), CAST),
    ],
)
def test_the_rotation_and_its_derivative(device, heads, length, shares_tables, dtypes, wanted):
    joined = randn(dtypes[0], 2 * length, sum(heads.widths))
    widths = heads.widths if heads.norms_span_all else (heads.size, heads.size)
    weights = randn(heads.q_norm and dtypes[1], widths[0]), randn(heads.k_norm and dtypes[1], widths[1])
    tables = [randn(dtypes[1], length * (2 - shares_tables), heads.angles) for _ in range(2)]
    given = moved(device, joined, *weights, *tables, skip=8 if shares_tables else 1)
    exact_inputs = leaves(joined, *weights)
    exact = rotated(*exact_inputs, *tables, heads, length)
    for ours, expected in zip(activations.rotate(*given, heads, length), exact, strict=True):
        assert_is_rounded(ours, expected, joined.dtype)

    grads = [randn(joined.dtype, *each.shape) for each in exact]
    torch.autograd.backward(exact, [each.double() for each in grads])
    grads = moved(device, *grads, skip=1)
    grads[1] = grads[1].transpose(1, 2).contiguous().transpose(1, 2)
    kept = given[0] if heads.q_norm or heads.k_norm else None
    for trains in (False, True):
        rows, *of_weights = activations.rotation_derivative(grads, kept, *given[1:], heads, wanted, trains)
        assert_has_forms(rows, exact_inputs[0].grad, wanted)
        for ours, weight in zip(of_weights, exact_inputs[1:], strict=True):
            assert (ours is None) == (weight is None or not trains)
            if ours is not None:
                assert_is_rounded(ours, weight.grad, ours.dtype)


@pytest.mark.parametrize(
    ("gate", "cols", "dtype", "wanted", "again"),
    [
        (SILU, 400, bfloat16, CAST, CAST),
        (Gate("gelu_tanh"), 768, float16, Wanted(float16, True), Wanted(float16)),
        (Gate("gelu"), 48, float32, Wanted(float32), BOTH),
        (GPT_OSS, 720, bfloat16, BOTH, BOTH),
        (SILU, 301, bfloat16, Wanted(bfloat16), Wanted(bfloat16)),
        (GPT_OSS, 301, float32, Wanted(float32), NOTHING),
        (SILU, 2064, bfloat16, CAST, BOTH),
        (SILU, 37008, bfloat16, BOTH, CAST),
        *(on_a_gpu(SILU, cols, bfloat16, CAST, CAST) for cols in (12288, 14336, 28672, 53248)),
        on_a_gpu(GPT_OSS, 2880, bfloat16, CAST, CAST),
    ],
)
@pytest.mark.parametrize("keeps_a_cast", [False, True])
def test_an_activation_and_its_derivative(device, gate, cols, dtype, wanted, again, keeps_a_cast):
    cols += -cols % 16 * keeps_a_cast
    hidden, grad = randn(dtype, 3, 2 * cols), randn(dtype, 3, cols)
    hidden[0, -2:] = 9
    hidden[1] = 0
    hidden_there, grad_there = moved(device, hidden, grad, skip=1)
    rows, kept = activations.activate(hidden_there, gate, wanted, keeps_a_cast)
    assert_has_forms(rows, oracle_products.gated(hidden.double(), gate), wanted)
    assert (kept is not None) == keeps_a_cast
    if keeps_a_cast:
        assert_is_exact_cast(kept, hidden)
        hidden = value_of(*per_token(hidden)).float()
    (exact,) = leaves(hidden)
    (product := oracle_products.gated(exact, gate)).backward(grad.double())
    results = activations.activation_derivative(grad_there, *(kept or (hidden_there, None)), gate, wanted, again)
    assert_has_forms(results[0], exact.grad, wanted)
    assert_has_forms(results[1], product, again)


def every_pass(x, weight, wanted, trains=True):
    """The rows of each pass over tokens of 64 features, and the gradients of the weight."""
    heads = Heads(2, 1, 16, 16, 16, PLAIN, PLAIN)
    table = x.new_ones(1, 16)
    rotation = weight[:16], weight[:16], table, table, heads
    _, of_norm, of_weight = activations.norm_derivative(x, x, weight, PLAIN, x, 1.0, wanted, trains)
    rotated_heads = activations.rotate(x, *rotation, 1)
    of_rotation, *of_head_weights = activations.rotation_derivative(rotated_heads, x, *rotation, wanted, trains)
    activated, kept = activations.activate(x, SILU, wanted, trains)
    derivatives = activations.activation_derivative(x[:, :32].contiguous(), *(kept or (x, None)), SILU, wanted, wanted)
    _, normed = activations.add_and_normalize(x, x, 1.0, weight, PLAIN, wanted)
    return [normed, of_norm, of_rotation, activated, *derivatives], [of_weight, *of_head_weights]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(device, bad):
    x, weight = moved(device, randn(bfloat16, 3, 64), randn(bfloat16, 64))
    clean, _ = every_pass(x, weight, BOTH)
    x[1, 3] = bad
    for rows, expected in zip(every_pass(x, weight, BOTH)[0], clean, strict=True):
        assert not rows.values[1].isfinite().all() and rows.cast.scales[1].isnan()
        for ours, theirs in zip((rows.values, *rows.cast), (expected.values, *expected.cast), strict=True):
            assert torch.equal(ours[::2].float(), theirs[::2].float())


def test_no_tokens(device):
    results, of_weights = every_pass(*moved(device, randn(bfloat16, 0, 64), randn(bfloat16, 64)), BOTH)
    assert [rows.cast.codes.shape for rows in results] == [(0, width) for width in (64, 64, 64, 32, 64, 32)]
    assert [each.tolist() for each in of_weights] == [[0] * 64, [0] * 16, [0] * 16]


def test_calls_of_one_size_with_other_buffers_take_launches_of_their_own(kernel_device):
    x, weight = moved(kernel_device, randn(bfloat16, 1, 64), randn(bfloat16, 64))
    expected, _ = every_pass(x.float(), weight, Wanted(float32), False)
    for wanted, trains in [(NOTHING, False), (CAST, False), (CAST, True), (BOTH, False), (Wanted(float32), False)]:
        results, _ = every_pass(x, weight, wanted, trains)
        for index in (0, 1, 3):  # the others read what an earlier pass has rounded
            assert_has_forms(results[index], expected[index].values.cpu().double(), wanted)
    for delta, own_weight in itertools.product([None, x, x.float()], [None, weight.float()]):
        _, rows = activations.add_and_normalize(x, delta, 0.0, own_weight, PLAIN, CAST)
        exact = normalized(x.double(), own_weight, PLAIN).cpu()
        assert_has_forms(rows, exact, CAST)


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_past_2_to_the_31():
    """The last tokens' results are those that they have alone, with many more tokens than summing programs."""
    x = torch.randn(2**25 + 64, 64, device="cuda", dtype=bfloat16)
    for rows, alone in zip(every_pass(x, x[0], CAST)[0], every_pass(x[-64:], x[0], CAST)[0], strict=True):
        assert torch.equal(rows.cast.codes[-64:].float(), alone.cast.codes.float())
