import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("target", ["cuda 80", "cuda 90", "cuda 100", "hip gfx950"])
def test_every_kernel_compiles(target):
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, ROOT / "tests/cross_compile.py", *target.split()], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    sources = "".join(file.read_text() for file in (ROOT / "kernels").glob("*.py"))
    assert {kernel["name"] for kernel in compiled if kernel["bytes"]} == set(re.findall(r"def (\w+_kernel)\(", sources))
    if target.startswith("cuda"):
        # An aligned input that lost its vector accesses would be exact, and half as fast.
        vectorised = {kernel["name"] for kernel in compiled if kernel["vector_loads"]}
        assert vectorised == {kernel["name"] for kernel in compiled}
