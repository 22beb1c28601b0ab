import os
import re
import sys

import pytest
import torch
from programs import command, forked, torchrun

import mxshard as mx
from mxshard.cli import selfcheck
from mxshard.runtime.comm import Comm
from mxshard.tensors import reference


def test_one_process():
    out = command(sys.executable, "-m", "mxshard").ok()
    assert mx.__version__ in out and torch.__version__ in out and "1 rank on the CPU" in out
    assert out.count(" ok\n") == 6 and "decode, then torch.mm" in out


def test_under_torchrun():
    out = torchrun(2, "-m", "mxshard").ok()
    assert out.count(" ok\n") == 6 and "seams, world size 2" in out


def skip_the_exchange():
    Comm.max = lambda self, values: None


def test_a_lost_exchange_fails():
    result = forked(3, "mxshard", before=skip_the_exchange)
    assert "4 of 6 checks failed" in result.refusal() and result.out.count("FAILED") == 4
    assert re.search("enable_fsdp.*FAILED", result.out) and re.search("ZeroOptimizer.*FAILED", result.out)


def zero_the_casts_of_rank_1():
    cast = reference.cast
    if os.environ["RANK"] == "1":
        reference.cast = lambda shard, *args, **options: cast(shard * 0, *args, **options)


def test_wrong_bytes_on_one_rank_fail():
    result = forked(2, "mxshard", before=zero_the_casts_of_rank_1)
    assert "checks failed" in result.refusal() and "FAILED: on rank 1: the block [1.0, -0.3]" in result.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA device")
def test_cuda_without_a_gpu_is_refused():
    assert "finds no GPU; pass --device cpu" in forked(2, "mxshard", "--device", "cuda").refusal()


def test_the_kernel_check_sees_a_difference(kernel_device, monkeypatch):
    selfcheck.kernels_against_torch(kernel_device)
    factors = iter([1, 2])
    monkeypatch.setattr(selfcheck, "quantize", lambda x, recipe: mx.quantize(x * next(factors), recipe))
    with pytest.raises(ValueError, match="differ from the torch path"):
        selfcheck.kernels_against_torch(kernel_device)
