"""Blackwell's MXFP8 GEMM, for machines that lack it."""

import oracle
import oracle_layouts
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ScaledGemm(TorchDispatchMode):
    """Records calls of the native GEMM. On the CPU, which has none, it computes one from cuBLAS's definition."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        native = "scaled_mm" in func.__name__
        self.calls += native
        if not native or args[0].is_meta:
            return func(*args, **(kwargs or {}))
        a, b, (a_scales,), _, _, (b_scales,) = args[:6]
        assert a.stride() == (a.shape[1], 1) and b.stride() == (1, b.shape[0])
        return self.decode(a, a_scales) @ self.decode(b.T, b_scales).T

    @staticmethod
    def decode(data, scales):
        places = oracle_layouts.swizzled_places(len(data), data.shape[1] // 32)
        return oracle.dequantize(oracle.raw(data), oracle.raw(scales)[places], "rowwise", data.dtype, torch.float32)
