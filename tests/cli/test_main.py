import os
import re
import site
import sys
from functools import partial

import pytest
import torch
from programs import command, forked, torchrun

import mxshard as mx
from mxshard.cli import commands, selfcheck
from mxshard.runtime.comm import Comm
from mxshard.tensors import reference


def test_one_process():
    out = command(sys.executable, "-m", "mxshard").ok()
    assert mx.__version__ in out and torch.__version__ in out and "1 rank on the CPU" in out
    assert out.count(" ok\n") == 6 and "decode, then torch.mm" in out


@pytest.mark.slow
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


def have_an_old_driver():
    def start_cuda():
        raise RuntimeError("the driver is too old\n(found version 11040)")

    torch.cuda.is_available, torch.cuda.device_count, torch.cuda.init = lambda: False, lambda: 8, start_cuda
    del sys.argv[1:3]  # --device cpu


def test_a_driver_that_is_too_old_is_named():
    line = forked(2, "mxshard", before=have_an_old_driver).refusal()
    assert "cannot use its driver (the driver is too old (found version 11040))" in line and "--device cpu" in line


def test_two_builds_of_triton_are_refused(tmp_path):
    (tmp_path / "triton_rocm-3.6.0.dist-info").mkdir()
    (tmp_path / "triton_rocm-3.6.0.dist-info/METADATA").write_text("Name: triton-rocm\nVersion: 3.6.0\n")
    result = forked(1, "mxshard", before=partial(site.addsitedir, str(tmp_path)))
    assert "triton and triton-rocm are installed over each other" in result.refusal()


def test_a_command_gets_the_arguments_after_it(monkeypatch):
    calls = []
    for name in commands.COMMANDS:
        monkeypatch.setattr(f"mxshard.cli.{name}_program.main", lambda argv, name=name: calls.append((name, argv)))
    for argv in (["cast", "model", "--help"], ["estimate", "model"], ["check"], [], ["--device", "cpu"]):
        commands.main(argv)
    checks = [("check", []), ("check", []), ("check", ["--device", "cpu"])]
    assert calls == [("cast", ["model", "--help"]), ("estimate", ["model"]), *checks]


def test_help_and_an_unknown_command_list_the_commands(capsys):
    commands.main(["--help"])
    assert re.findall(r"^  (\w+)", capsys.readouterr().out, re.MULTILINE) == list(commands.COMMANDS)
    with pytest.raises(SystemExit, match=r"error: there is no command 'export'; use one of .*cast"):
        commands.main(["export"])
