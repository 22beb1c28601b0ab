"""Which machine a rank is on, and which of its peers have died. A slow or stopped peer never counts as dead."""

from __future__ import annotations

import functools
import os
import socket
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from mxshard.runtime.comm import Comm

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_UNUSED_TAG = int.from_bytes(b"mxsh", "big")


def this_machine() -> tuple[str, str]:
    """The host name and the boot id, by which NCCL also tells machines apart."""
    try:
        return socket.gethostname(), _BOOT_ID.read_text().strip()
    except OSError:
        return socket.gethostname(), ""


@functools.cache
def _machine_checksum() -> str:
    return str(zlib.crc32(repr(this_machine()).encode()))


def this_process() -> str:
    """One line, for the other ranks' `remember_processes`."""
    return f"{Comm(None).rank} {_machine_checksum()} {os.getpid()} {_start_time(os.getpid())}\n"


def remember_processes(lines: Iterable[str]) -> None:
    """Keeps those that this process can see running, which leaves out other machines and other containers."""
    for rank, machine, pid, started in map(str.split, lines):
        if machine == _machine_checksum() and _start_time(int(pid)) == started:
            _processes()[int(rank)] = int(pid), started


def dead_ranks(comms: Sequence[Comm]) -> list[int]:
    """By their numbers in the job. NCCL cannot be asked, so without gloo only remembered processes are seen to die."""
    dead = set()
    for comm in comms:
        for peer, rank in enumerate(dist.get_process_group_ranks(comm.group)):
            process = _processes().get(rank)
            if peer != comm.rank and (_start_time(process[0]) != process[1] if process else _has_hung_up(comm, peer)):
                dead.add(rank)
    return sorted(dead)


def _processes() -> dict[int, tuple[int, str]]:
    return Comm(None).cached("processes", dict)


def _start_time(pid: int) -> str | None:
    """None unless the process is running. It tells a process from a later one with the same id."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[0] in "ZX" else fields[19]


def _has_hung_up(comm: Comm, peer: int) -> bool:
    """Gloo refuses to start a receive on a closed connection. On an open one, nothing ever answers this receive."""
    assert comm.group is not None
    backend = comm.group._get_backend(torch.device("cpu")) if "cpu" in comm.devices() else None
    if type(backend).__name__ != "ProcessGroupGloo" or os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":
        return False  # lazy connections would be made now, which waits for the peer
    try:
        backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)  # type: ignore[union-attr]
    except RuntimeError:
        return True
    return False
