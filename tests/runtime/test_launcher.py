"""Which releases of Triton have their kernels called directly. The kernel and the GPU are recorders."""

from types import SimpleNamespace

import pytest
import torch

from mxshard.kernels import launcher


class Kernel:
    def __init__(self):
        self.arg_names, self.launches = ["buffer", "length"], []

    def __getitem__(self, grid):
        def through_triton(*args, **options):
            self.launches.append("triton")
            return SimpleNamespace(function=0, packed_metadata=(), run=lambda *words: self.launches.append("direct"))

        return through_triton


@pytest.mark.parametrize(
    ("release", "later"),
    [("3.6.0", "direct"), ("3.9.1+git1234", "direct"), ("3.10.0", "triton"), ("3.60.0", "triton"), ("4.6.0", "triton")],
)
def test_only_known_releases_are_called_directly(release, later, monkeypatch):
    monkeypatch.setattr(launcher.triton, "__version__", release)
    monkeypatch.setattr(launcher, "_variants", {})
    monkeypatch.setattr(launcher, "_current_stream", lambda index: 0)
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    monkeypatch.setattr(torch.version, "hip", None)
    kernel, buffer, device = Kernel(), torch.ones(4), torch.device("cuda", 0)
    prepared = launcher.Prepared(kernel, (1,), device, 4)
    prepared(buffer)
    prepared(buffer)
    launcher.launch(kernel, (1,), device, buffer, 4)
    assert kernel.launches == ["triton", later, later]
