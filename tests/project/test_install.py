import importlib.metadata
import os
import runpy
import shutil
import sys
import zipfile

import pytest
from oracle import assert_exact
from programs import ROOT, command, torchrun
from readme import run_job, save_stand_in
from safetensors.torch import save_file
from samples import weight

import mxshard as mx
from mxshard.storage.quantized_file import load_quantized

PIP = sys.executable, "-m", "pip"
# With a recent setuptools at hand, building needs no package index.
BUILD = ["--no-build-isolation"] * (int(importlib.metadata.version("setuptools").partition(".")[0]) >= 77)
# Imported by every process of the run, it records where each mxshard module came from.
WITNESS = """
import atexit, sys

@atexit.register
def record():
    with open("modules.txt", "a") as file:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "mxshard" and getattr(module, "__file__", None):
                file.write(module.__file__ + "\\n")
"""


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "a checkout"
    for name in ("mxshard", "kernels", "launch"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel_of(checkout):
    command(*PIP, "wheel", "--no-deps", *BUILD, "--wheel-dir", checkout / "dist", checkout).ok()
    (wheel,) = (checkout / "dist").iterdir()
    return wheel


def test_the_wheel_has_every_module(checkout):
    sources = [*(checkout / "mxshard").rglob("*.py"), *(checkout / "mxshard/kernels").rglob("*.py")]
    expected = {path.relative_to(checkout).as_posix() for path in sources}
    assert "mxshard/kernels/cast.py" in expected
    assert {name for name in zipfile.ZipFile(wheel_of(checkout)).namelist() if name.endswith(".py")} == expected


@pytest.mark.parametrize("installed", ["triton", "triton-rocm", "pytorch-triton-rocm", None])
def test_triton_is_required_unless_torch_brought_another_build(installed, tmp_path, monkeypatch):
    """The package is where pip's isolated build has it: in the environment, but not on sys.path."""
    if installed:
        record = tmp_path / f"{installed.replace('-', '_')}-3.6.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {installed}\nVersion: 3.6.0\n")
    declared = {}
    monkeypatch.setattr("setuptools.setup", declared.update)
    monkeypatch.setattr("site.getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setattr("site.ENABLE_USER_SITE", False)
    monkeypatch.setattr("sys.path", [path for path in sys.path if "-packages" not in path])
    runpy.run_path(str(ROOT / "setup.py"))
    assert ("triton>=3.6" in declared["install_requires"]) == (installed in ("triton", None))
    assert all(">=" in requirement for requirement in declared["install_requires"])


def git_url_of(checkout):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], ["commit", "--message", "test"]):
        command(*git, *words, cwd=checkout).ok()
    return f"git+{checkout.rename(checkout.with_name('repository')).as_uri()}"


@pytest.mark.parametrize("package_of", [wheel_of, pytest.param(git_url_of, marks=pytest.mark.slow)])
def test_an_install_runs_the_cast_and_the_readme_example(checkout, tmp_path, package_of):
    site, work, x = tmp_path / "site", tmp_path / "work", weight((70, 100))
    command(*PIP, "install", "--no-deps", "--no-compile", *BUILD, "--target", site, package_of(checkout)).ok()
    (site / "sitecustomize.py").write_text(WITNESS)
    work.mkdir()
    save_file({"x": x}, work / "in.safetensors")
    cast = site / "bin/mxshard", "cast", "in.safetensors", "--output", "out"
    torchrun(2, "--no-python", *cast, cwd=work, PYTHONPATH=site).ok()
    assert_exact(load_quantized(work / "out")["x"], x, mx.Recipe())
    save_stand_in(work)
    trained, loaded = run_job(work, PYTHONPATH=site)
    assert "Cast to MXFP8: 7" in trained and loaded.strip()
    modules = set((work / "modules.txt").read_text().splitlines())
    assert f"{site}/mxshard/kernels/cast.py" in modules
    assert all(module.startswith(f"{site}/") for module in modules)


def test_mxshard_imports_no_framework_and_transformers_imports_from_the_root():
    script = """
import sys, mxshard, mxshard.integrations
assert not {"accelerate", "deepspeed", "lightning", "peft", "torchtitan", "transformers"} & sys.modules.keys()
from transformers import LlamaForCausalLM
print(LlamaForCausalLM.__name__)
"""
    assert command(sys.executable, "-c", script, cwd=ROOT).ok().strip() == "LlamaForCausalLM"


def test_the_wrappers_install_once_for_each_release_of_torch(checkout, tmp_path):
    """The interpreter is a script that notes its arguments, and copies itself to make an environment."""
    python, calls = tmp_path / "bin/python3", tmp_path / "calls"
    python.parent.mkdir()
    python.write_text(
        f'#!/bin/sh\necho "$*" >> "{calls}"\n'
        'if [ "$2" = venv ]; then mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip"; fi\n'
    )
    python.chmod(0o755)

    def calls_of(torch=""):
        calls.write_text("")
        path = f"{python.parent}:{os.environ['PATH']}"
        command("bash", checkout / "launch/test.sh", "-k", "x", MXSHARD_PYTHON="", TORCH=torch, PATH=path).ok()
        *set_up, last = calls.read_text().splitlines()
        assert last.startswith("-m pytest") and last.endswith(" -k x")
        return set_up

    install = "-m pip install --editable .[test]"
    assert calls_of() == [f"-m venv {checkout}/.venv", install]
    assert calls_of() == []
    assert calls_of("2.11.0") == [f"-m venv {checkout}/.venv-2.11.0", install.replace("--", "torch==2.11.0 --")]
    with (checkout / "pyproject.toml").open("a") as file:
        file.write("\n")
    assert calls_of() == [install]

    calls.write_text("")
    settings = {"MXSHARD_PYTHON": "", "TORCH": "", "SLURM_SUBMIT_DIR": checkout}
    job = command("bash", checkout / "launch/train.slurm", **settings)
    assert job.status == 1 and "run 'bash launch/setup.sh' first" in job.err and not calls.read_text()
    command("bash", checkout / "launch/setup.sh", **settings).ok()
    assert calls.read_text() == "-m pip install --editable .[hf]\n"
