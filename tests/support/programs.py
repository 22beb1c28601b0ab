"""Runs the programs on CPU ranks, offline: under torchrun, or in forked processes, which start far sooner."""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from ranks import _CONTEXT

ROOT = Path(__file__).parents[2]
SETTINGS = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "MXSHARD_PYTHON": sys.executable}
TIMEOUT = 300


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self.out

    def refusal(self):
        """The one line of error."""
        lines = [line for line in self.err.splitlines() if ": error: " in line]
        assert self.status == 1 and len(lines) == 1, self.out + self.err
        # torchrun adds a traceback of its own.
        assert not [
            line for line in self.err.splitlines() if line.strip().startswith("File") and str(ROOT / "mxshard") in line
        ]
        return lines[0]


def command(*words, cwd=None, **settings):
    env = os.environ | SETTINGS | {name: str(value) for name, value in settings.items()}
    with subprocess.Popen(
        map(str, words), cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            out, err = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun stop its ranks
    return Result(process.returncode, out, err)


def torchrun(world, *words, **options):
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", world
    return command(*launcher, *words, **options)


def _rank(program, args, settings, folder, before):
    os.environ.update(settings)
    torch.set_num_threads(1)
    for descriptor, name in [(1, "out"), (2, "err")]:
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = [str(program), "--device", "cpu", *map(str, args)]
    if before:
        before()
    if isinstance(program, Path):
        sys.path.insert(0, str(program.parent))
        runpy.run_path(str(program), run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__")


def forked(world, program, *args, before=None):
    """Runs a script or a module with the variables that torchrun sets. All ranks must end with the same status."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    settings = SETTINGS | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    settings |= {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("out", "err")]
        for file in files:
            file.touch()
        ranks = [settings | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]
        processes = [_CONTEXT.Process(target=_rank, args=(program, args, rank, folder, before)) for rank in ranks]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(TIMEOUT / world)
            statuses = {process.exitcode for process in processes}
        finally:
            for process in processes:
                process.kill()
        out, err = (file.read_text() for file in files)
    assert len(statuses) == 1 and None not in statuses, f"statuses {statuses}\n{out}{err}"
    return Result(statuses.pop(), out, err)


def blocks_of(page):
    """A page's Python examples."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def zero_a_part(path, length=32 * 1024):
    """Damages the middle of a file, and keeps its size."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(length))
