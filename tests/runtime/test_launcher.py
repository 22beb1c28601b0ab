"""Which releases of Triton have their kernels called directly. The kernel and the GPU are recorders."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from mxshard.kernels import launcher


class Kernel:
    def __init__(self):
        self.arg_names, self.launches = ["buffer", "unused", "length"], []

    def __getitem__(self, grid):
        return lambda *args, **options: self.launches.append("triton")

    def warmup(self, *args, **options):
        return Mock(
            run=lambda *words: self.launches.append("direct"),
            metadata=SimpleNamespace(num_warps=4, shared=0),
            metadata_group={"kernel.ptx": "a", "kernel.cubin": "b"},
            src=SimpleNamespace(signature={"buffer": "*fp32", "unused": "constexpr", "length": "i32"}),
        )


@pytest.mark.parametrize(
    ("release", "path"),
    [("3.6.0", "torch"), ("3.9.1+git1234", "direct"), ("3.10.0", "triton"), ("3.60.0", "triton"), ("4.6.0", "triton")],
)
def test_only_known_releases_are_called_directly(release, path, monkeypatch):
    monkeypatch.setattr(launcher.triton, "__version__", release)
    monkeypatch.setattr(launcher, "_variants", {})
    monkeypatch.setattr(launcher, "_current_stream", lambda index: 0)
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    monkeypatch.setattr(torch.version, "hip", None)
    kernel, buffer, device = Kernel(), torch.ones(4), torch.device("cuda", 0)

    def launch_by_torch(*words):
        assert words == (7, 1, 1, 1, 4, 0, "OiOO", (buffer.data_ptr(), 4, 0, 0), 0)
        kernel.launches.append("torch")

    static = SimpleNamespace(_load_kernel=lambda *_: (7, 0, 0), _launch_kernel=launch_by_torch)
    monkeypatch.setattr(torch._C, "_StaticCudaLauncher", static, raising=False)
    prepared = launcher.Prepared(kernel, (1,), device, None, 4)
    prepared(buffer)
    prepared(buffer)
    launcher.launch(kernel, (1,), device, buffer, None, 4)
    assert kernel.launches == [path] * 3
