"""What every program does first and last: read its arguments, join the other ranks, and stop together with them."""

from __future__ import annotations

import argparse
import datetime
import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from mxshard.runtime.agreement import Facts, agree
from mxshard.runtime.comm import Comm
from mxshard.runtime.shutdown import wait_for_gloo_at_exit

T = TypeVar("T")

_TIMEOUT = 1800


class Refusal(Exception):
    """Ends a program with a one-line message. Raise it on every rank or on none."""


def positive(text: str) -> int:
    """An argument's type: a whole number from 1 up."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {text!r}")
    return int(text)


def _setting(name: str, default: int) -> int:
    return int(os.environ.get(name, default))


class Parser(argparse.ArgumentParser):
    """Has the options that all programs share.

    torchrun rejects a program's option if it is the start of two of its own, as `--log` is of `--log-dir` and
    `--logs-specs`.
    """

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda where there is a GPU")
        self.add_argument(
            "--timeout",
            type=positive,
            default=_TIMEOUT,
            metavar="SECONDS",
            help="how long a rank waits for the others (default: %(default)s)",
        )

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see --help)")

    def print_help(self, file: Any = None) -> None:
        if not _setting("RANK", 0):
            super().print_help(file)


@dataclass(frozen=True)
class World:
    """This process among the ranks of a program."""

    comm: Comm
    device: torch.device
    neighbours: int  # the ranks that draw on this device's memory, this one included

    @property
    def rank(self) -> int:
        return self.comm.rank

    @property
    def size(self) -> int:
        return self.comm.size

    def __str__(self) -> str:
        where = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        return f"{self.size} rank{'s' * (self.size > 1)} on {where} ({dist.get_backend()})"

    def say(self, text: str) -> None:
        """Prints on rank 0, above any progress bar."""
        if not self.rank:
            tqdm.write(text)
            sys.stdout.flush()

    def progress(self, **options: Any) -> tqdm:
        """A progress bar on rank 0."""
        return tqdm(disable=bool(self.rank), mininterval=1, leave=False, **options)

    def together(self, action: Callable[[], T], facts: Callable[[T], Facts] = lambda _: {}) -> T:
        """`agree` for a program: bad input, a bad file or a missing package on any rank makes every rank refuse."""
        try:
            return agree(self.comm, action, facts, self.device)
        except (ImportError, OSError, ValueError) as error:
            raise Refusal(" ".join(str(error).split()).removeprefix("on rank 0: ")) from error

    def on_first(self, action: Callable[[], object]) -> None:
        """Runs `action` on rank 0 while the others wait. If it fails, every rank refuses."""
        self.together(lambda: None if self.rank else action())

    def check_same(self, what: str, value: object) -> None:
        """Refuses unless every rank has the same `value`, as they may not when each node reads its own disk."""
        digest = hashlib.sha256(repr(value).encode()).hexdigest()[:8]
        self.together(lambda: None, lambda _: {f"{what} (give every node the same files)": f"checksum {digest}"})


def _join(kind: str, timeout: int) -> World:
    rank, size = _setting("RANK", 0), _setting("WORLD_SIZE", 1)
    neighbours = local_size = _setting("LOCAL_WORLD_SIZE", 1)
    device, limit = torch.device("cpu"), datetime.timedelta(seconds=timeout)
    if kind == "cuda":
        gpus = torch.cuda.device_count()
        device, neighbours = torch.device("cuda", _setting("LOCAL_RANK", 0) % gpus), -(-local_size // gpus)
        if neighbours > 1:  # NCCL shares a GPU only between what it takes for different hosts
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(device)
    store: dist.Store = next(dist.rendezvous("env://", timeout=limit))[0] if size > 1 else dist.HashStore()
    if size == local_size:
        # torchrun keeps its store across restarts, with the addresses of the dead ranks in it. Nodes count restarts
        # apart, so on several of them TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 does this job.
        store = dist.PrefixStore(f"restart{_setting('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", None, limit, size, rank, store)
    wait_for_gloo_at_exit()
    world = World(Comm(None), device, neighbours)
    if kind == "cuda" and neighbours > 1:
        world.say(f"Ranks outnumber GPUs, so {neighbours} share one. Their link is a local socket, which is slow.")
    return world


def _check_driver() -> None:
    """torch counts the GPUs without starting CUDA, so it also counts those whose driver is too old for it."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise Refusal(
            f"this machine has a GPU, but torch {torch.__version__} cannot use its driver ({cause}); update the "
            "driver, install a build of torch that fits it, or pass --device cpu"
        ) from error


def _device_type(choice: str | None) -> str:
    if choice != "cpu":
        _check_driver()
    kind = choice or ("cuda" if torch.cuda.is_available() else "cpu")
    if kind == "cuda":
        gpus, local_size = torch.cuda.device_count(), _setting("LOCAL_WORLD_SIZE", 1)
        if not torch.cuda.is_available():
            raise Refusal(f"--device is cuda, but torch {torch.__version__} finds no GPU; pass --device cpu")
        if gpus < local_size < _setting("WORLD_SIZE", 1):
            raise Refusal(f"ranks can share a GPU on a single node only; pass --nproc-per-node {gpus} to torchrun")
    return kind


def run(parser: Parser, program: Callable[[argparse.Namespace, World], None], argv: list[str] | None = None) -> None:
    """Runs `program` on this rank: one of torchrun's, or else the only one. A `Refusal` gives exit status 1."""
    world, status = None, 0
    try:
        args = parser.parse_args(argv)
        world = _join(_device_type(args.device), args.timeout)
        program(args, world)
    except Refusal as refusal:
        world, status = world or _join("cpu", 60), 1
        if not world.rank:
            print(f"{parser.prog}: error: {refusal}", file=sys.stderr, flush=True)
    # torchrun kills every rank once one has failed, so none may leave before rank 0 has printed.
    assert world is not None
    world.comm.share(None, world.device)
    dist.destroy_process_group()
    sys.exit(status)
