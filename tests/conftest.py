import fcntl
import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import quick_interpreter

    quick_interpreter.skip_unread_overflow_checks()
    quick_interpreter.patch_the_language_once_a_launch()
    quick_interpreter.let_scalars_bound_loops()

from mxshard.kernels.launcher import Prepared
from mxshard.kernels.turns import ONE_FOR_EACH_TOKEN
from mxshard.runtime import dispatch

pytest.register_assert_rewrite("adapted", "oracle", "oracle_four_bits", "oracle_products", "samples", "sharding")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def runs_kernels(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "kernel_device" in item.fixturenames or parameters.get("device") == "triton"


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if runs_kernels(item):
            item.add_marker(pytest.mark.kernels)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("slow") and not config.getoption("slow"):
            item.add_marker(pytest.mark.skip(reason="slow; pass --slow"))


@pytest.fixture(autouse=True)
def _share_the_gpu(request):
    """Workers share one GPU. So none keeps memory between its tests, and those that are marked large take turns."""
    with Path(tempfile.gettempdir(), f"mxshard-large-test-{os.getuid()}").open("a") as turn:
        if request.node.get_closest_marker("large"):
            fcntl.flock(turn, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 28:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture
def kernel_device(monkeypatch):
    """A device whose tensors take the Triton kernels: the GPU, or else the CPU under Triton's interpreter."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr(dispatch, "TRITON_DEVICES", {"cpu"})
    return torch.device("cpu")


@pytest.fixture(params=["torch", "triton"])
def device(request):
    """Runs a test once on each path."""
    return request.getfixturevalue("kernel_device") if request.param == "triton" else torch.device("cpu")


@pytest.fixture
def two_programs_in_turn(monkeypatch):
    """For the kernels whose programs take tokens in turn, so that they do so with few tokens too."""

    def programs_for(launch, tokens):
        return tokens if launch._grid[0] == ONE_FOR_EACH_TOKEN else min(tokens, 2)

    monkeypatch.setattr(Prepared, "programs_for", programs_for)
