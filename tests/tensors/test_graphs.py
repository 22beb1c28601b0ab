"""The quantizers under torch.compile, opcheck and CUDA graphs."""

import pytest
import samples
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mxshard as mx
from mxshard.tensors.gemm import matmul
from mxshard.tensors.per_head import dequantize_per_head, quantize_per_head
from mxshard.tensors.per_tensor import dequantize_per_tensor, quantize_per_tensor
from mxshard.tensors.rows import dequantize_rows, quantize_rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def planes(x):
    q = mx.quantize(x)
    return q.rowwise.data, q.rowwise.scales, q.colwise.data, q.colwise.scales, q.colwise.dequantize(x.dtype)


def gemm(x):
    w = mx.quantize(x, mx.SQUARE).square
    return w.padded_scales(), w.swizzled_scales("colwise"), matmul(w, w, transpose_b=True)


def rows(x):
    data, scales = quantize_rows(x, 128)
    return data, scales, dequantize_rows(data, scales, x.dtype)


def per_tensor(x):
    data, scale_inv, amax = quantize_per_tensor(x)
    delayed = *quantize_per_tensor(x, amax), *quantize_per_tensor(x, 2.0)
    return data, scale_inv, amax, *delayed, dequantize_per_tensor(data, scale_inv, x.dtype)


def per_head(x):
    fused = x.view(2, -1, 6, 32)
    cache = torch.zeros_like(fused, dtype=torch.int8)
    data, scale = quantize_per_head(fused[:, :, 2:4], cache[:, :, :2])
    return cache, scale, *quantize_per_head(fused[:, :, 4:]), dequantize_per_head(data, scale, x.dtype)


FUNCTIONS = [planes, gemm, rows, per_tensor, per_head]


def everything(x):
    return [output for function in FUNCTIONS for output in function(x)]


def sample(seed, height=64):
    return samples.weight((height, 192), torch.bfloat16, seed).to(DEVICE)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_inductor_gives_the_bytes_of_eager():
    def step(x, given):
        return *everything(x), given.dequantize(), given.swizzled_scales()

    arguments = sample(0), mx.quantize(sample(1), mx.SQUARE).square
    assert_same(torch.compile(step, fullgraph=True)(*arguments), step(*arguments))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_one_graph_serves_other_sizes(function):
    compiled, x = torch.compile(function, fullgraph=True, backend="aot_eager"), sample(0, 160)
    torch._dynamo.mark_dynamic(x, 0)
    assert_same(compiled(x), function(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(sample(1, 224)), function(sample(1, 224)))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "mxshard":
            self.arguments.setdefault(func, args)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("function", "operators"), [(planes, 2), (gemm, 2), (rows, 2), (per_tensor, 4), (per_head, 2)])
def test_opcheck(function, operators):
    with Calls() as calls:
        function(sample(0))
    assert len(calls.arguments) >= operators
    for operator, arguments in calls.arguments.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_cuda_graph_replays_on_new_values(function):
    x, graph = sample(0), torch.cuda.CUDAGraph()
    function(x)
    with torch.cuda.graph(graph):
        outputs = function(x)
    for factor in (64, 1 / 64):  # an amax left over from the first replay would show in the second
        x.copy_(sample(1) * factor)
        graph.replay()
        assert_same(outputs, function(x))
