"""The operands of FP8 products from their definitions, and a linear layer on them in float64."""

import numpy as np
import oracle
import torch

import mxshard as mx

E4M3 = torch.float8_e4m3fn
CODE, LARGEST, _ = oracle.FORMATS[E4M3]


@np.errstate(all="ignore")
def per_token(tensor):
    """(bytes, the scale that decodes each row) of finite values."""
    x = oracle.values(tensor)
    amax = np.abs(x).max(1, keepdims=True)
    factors = np.where(amax > 0, np.minimum(np.float32(LARGEST) / amax, np.float32(2.0**127)), np.float32(1))
    return (x * factors).clip(-LARGEST, LARGEST).astype(CODE).view(np.uint8), (np.float32(1) / factors) * (amax > 0)


def over_tokens(data, scales):
    """(bytes, scale) of such rows, rounded again under their largest scale."""
    factors = scales * (np.float32(1) / (scales.max() or np.float32(1)))
    return (data.view(CODE).astype(np.float32) * factors).clip(-LARGEST, LARGEST).astype(CODE).view(
        np.uint8
    ), scales.max()


def shifted(weight):
    """(bytes, scale) of the square plane, rounded again under its largest scale."""
    scale = oracle.POWERS[oracle.quantize(weight, "square", mx.SQUARE)[1].max()]
    decoded = oracle.values(oracle.round_trip(weight, "square", mx.SQUARE, torch.float32)).astype(np.float64)
    return (decoded / scale).astype(oracle.FORMATS[E4M3][0]).view(np.uint8), scale


def value_of(data, scale):
    return torch.from_numpy(data.view(CODE).astype(np.float64) * np.asarray(scale, np.float64))


def products(x, weight, grad):
    """The two operands of the forward product, of the input's gradient and of the weight's gradient, in float64."""
    x, weight, grad = per_token(x), value_of(*shifted(weight)), per_token(grad)
    return (
        (value_of(*x), weight.T),
        (value_of(*grad), weight),
        (value_of(*over_tokens(*grad)).T, value_of(*over_tokens(*x))),
    )


def assert_is_product(actual, a, b, bias=0):
    """`actual` is `a @ b + bias` but for the rounding of its sums and of itself: far less than FP8's own error."""
    sums = 2.0 ** (-10 if actual.is_cuda else -20)  # Hopper's tensor cores keep 14 bits
    exact = a @ b + bias
    limits = torch.finfo(actual.dtype)
    allowed = sums * (a.abs() @ b.abs() + abs(bias)) + limits.eps * exact.abs().clamp(min=limits.tiny)
    assert actual.shape == exact.shape
    excess = ((actual.detach().cpu().double() - exact).abs() / allowed.clamp(min=1e-300)).max().item()
    assert excess <= 1


def gated(hidden, gate):
    """The gated product of float64 rows."""
    first, up = (hidden[:, ::2], hidden[:, 1::2]) if gate.is_interleaved else hidden.chunk(2, 1)
    if limit := gate.limit:  # on it the gradient passes, as that of `clamp` does in torch 2.13 but not in 2.16
        first, up = (
            first.masked_fill(first > limit, limit),
            up.where(up.abs() <= limit, up.detach().clamp(-limit, limit)),
        )
    if gate.function == "gelu":
        return first * (1 + (first / 2**0.5).erf()) / 2 * (up + gate.offset)
    inner = gate.sharpness * first if gate.function == "silu" else (8 / np.pi) ** 0.5 * (first + 0.044715 * first**3)
    return first * inner.sigmoid() * (up + gate.offset)


def rows_of_experts(index, experts):
    """For each expert, the (token, choice) of its rows."""
    chosen = index.tolist()
    pairs = [(token, choice) for token, own in enumerate(chosen) for choice in range(len(own))]
    return [[(token, choice) for token, choice in pairs if chosen[token][choice] == each] for each in range(experts)]


@np.errstate(all="ignore")
def over_a_group(data, scales, other_scales):
    """(bytes, scale) of a gradient's rows times both operands' scales, under the largest such product."""
    products = scales * other_scales
    largest = np.abs(products).max(initial=np.float32(0))
    values = data.view(CODE).astype(np.float32) * (products / (largest or np.float32(1)))
    return values.clip(-LARGEST, LARGEST).astype(CODE).view(np.uint8), largest


def gradient_operands(grad, x):
    """The two operands of one expert's gradient in float64, from the (bytes, scales) of its rows."""
    return value_of(*over_a_group(*grad, x[1])).T, value_of(x[0], 1)
