import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GROUPED_GEMMS = {"multiply_groups_kernel", "sum_over_groups_kernel"}
KEEP_ROWS_IN_REGISTERS = {"cast_tokens_kernel", "norm_kernel", "rotation_kernel", "adamw_many_kernel"}
FEW_SCATTERED_BYTES = "adopt_seams sample largest_gathered route tile_groups scale_groups global_scales begin_step"


def cross_compile(job, target):
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    words = [sys.executable, ROOT / "tests/support/cross_compile.py", job, *target.split()]
    done = subprocess.run(words, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "target",
    ["cuda 90", *(pytest.param(each, marks=pytest.mark.slow) for each in ("cuda 80", "cuda 100", "hip gfx950"))],
)
def test_every_kernel_compiles_and_every_aligned_variant_moves_vectors(target):
    compiled = cross_compile("everything", target)
    sources = "".join(file.read_text() for file in (ROOT / "kernels").rglob("*.py"))
    expected = set(re.findall(r"def (\w+_kernel)\(", sources)) - (GROUPED_GEMMS if target == "cuda 80" else set())
    assert {kernel["name"] for kernel in compiled if kernel["bytes"]} == expected
    if target.startswith("hip"):
        return
    assert not [kernel for kernel in compiled if kernel["joins_and_splits_fp8_pairs"]]
    for kernel in compiled:
        if kernel["name"] in KEEP_ROWS_IN_REGISTERS:
            assert kernel["shared"] < 1024 if kernel["stages"] == 1 else kernel["copies_tiles"], kernel
    # A variant that lost its vector accesses would be exact, and half as fast.
    for kernel in compiled:
        tiling = kernel["tiling"]
        if kernel["name"].removesuffix("_kernel") in FEW_SCATTERED_BYTES.split() or kernel["copies_tiles"]:
            continue
        if kernel["decodes_four_bits"]:  # the codes of a thread's vector are one word
            assert kernel["vector_stores"] or not tiling["stores"], kernel
        elif tiling is None or tiling["loads"] or tiling["skewed"]:
            assert kernel["vector_loads"], kernel
        if tiling and tiling["stores"] and kernel["writes_elements"]:
            assert kernel["vector_stores"], kernel


@pytest.mark.parametrize(
    ("arch", "kilobytes"),
    [(90, 227), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((89, 99), (100, 227)))],
)
def test_the_kernels_of_experts_fit_in_shared_memory(arch, kilobytes):
    compiled = cross_compile("experts", f"cuda {arch}")
    assert all(kernel["bytes"] and kernel["shared"] <= 1024 * kilobytes for kernel in compiled)
    assert GROUPED_GEMMS <= {kernel["name"] for kernel in compiled}


def test_a_new_model_compiles_nothing_new():
    first, second = cross_compile("two_models", "cuda 90")
    assert second and set(second) <= set(first)
