"""How ranks raise an error together, so that none is left waiting in a collective.

`agree` uses collectives, and is for set-up. `agree_through_store` uses none, and is for calls made at every step.
"""

from __future__ import annotations

import hashlib
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import torch

from mxshard.runtime.comm import Comm
from mxshard.runtime.shutdown import wait_for_gloo_at_exit
from mxshard.runtime.store import PASSED, StoreBarrier
from mxshard.runtime.waiting import GAVE_UP, PeerWatch

Result = TypeVar("Result")
Facts = Mapping[str, object]  # what must be the same on every rank, by a name that fits "ranks disagree on ..."

_SHARED_ERRORS = TypeError, ValueError, OSError, ImportError  # any other is raised as a RuntimeError


def _as_fault(error: Exception, rank: int) -> str:
    """A fault is an error as text for other ranks: the name of its type, a space, and its message."""
    kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
    return f"{kind.__name__} on rank {rank}: {error}"


def _as_error(fault: str) -> Exception:
    name, message = fault.split(" ", 1)
    return next((kind for kind in _SHARED_ERRORS if kind.__name__ == name), RuntimeError)(message)


def agree(
    comms: Comm | Sequence[Comm],
    action: Callable[[], Result],
    facts: Callable[[Result], Facts] = lambda _: {},
    device: torch.device | None = None,
) -> Result:
    """This rank's result of `action`. Every rank raises if `action` raised on any, or if their `facts` differ.

    Args:
        comms: One group, or the group along each dimension of a mesh: the outcome then reaches the whole mesh.
        facts: Describes a result. Ranks exchange a digest of it, and the facts themselves only if those differ.
        device: Where NCCL sends from.
    """
    comms = [comm for comm in ([comms] if isinstance(comms, Comm) else comms) if comm.size > 1]
    if not comms:
        return action()
    wait_for_gloo_at_exit()
    result = cause = fault = None
    described: dict[str, str] = {}
    watch = PeerWatch(comms)
    with watch.watching():  # a rank that is busy with `action` is not absent
        try:
            result = action()
            described = {name: str(value) for name, value in facts(result).items()}
        except Exception as error:  # whatever it is, the other ranks must hear of it or they would wait for ever
            cause, fault = error, _as_fault(error, comms[0].rank)
        with watch.explaining():
            for comm in comms:
                fault = _first_fault(comm, fault, described, device)
    if fault is not None:
        raise _as_error(fault) from cause
    return cast(Result, result)


def refuse_together(comms: Comm | Sequence[Comm], fault: str | None, device: torch.device | None = None) -> None:
    """Raises a ValueError on all ranks if any has a fault."""

    def check() -> None:
        if fault is not None:
            raise ValueError(fault)

    agree(comms, check, device=device)


def _first_fault(comm: Comm, fault: str | None, facts: dict[str, str], device: torch.device | None) -> str | None:
    """The lowest rank's fault, or else the first difference between the ranks' facts. The same on every rank."""
    digest = hashlib.sha256(repr(facts).encode()).digest()
    faults, digests = zip(*comm.share((fault, digest), device), strict=True)
    if any(faults):
        return next(filter(None, faults))
    other = next((rank for rank in range(comm.size) if digests[rank] != digests[0]), None)
    if other is None:
        return None
    shared = comm.share(facts if comm.rank in (0, other) else {}, device)
    return f"ValueError {_describe_difference(shared[0], shared[other], other)}"


def _describe_difference(first: dict[str, str], other: dict[str, str], rank: int) -> str:
    for name in first | other:
        if first.get(name) != other.get(name):
            values = f"rank 0 has {first.get(name, 'none')}, rank {rank} has {other.get(name, 'none')}"
            return f"ranks disagree on {name}: {values}. Use the same on every rank."
    name = next(name for name, theirs in zip(first, other, strict=True) if name != theirs)
    return f"ranks disagree on the place of {name} in the order: see ranks 0 and {rank}. Use the same on every rank."


def agree_through_store(comm: Comm, describe: Callable[[], str], compare: bool = True) -> None:
    """Raises on all ranks unless `describe` returns the same text on each. Without `compare` it only runs.

    It goes through the group's key-value store, so it adds no collective and never waits for a device.
    """
    if comm.size == 1 or not compare:
        describe()
        return
    wait_for_gloo_at_exit()
    watch = PeerWatch([comm])
    cause = None
    with watch.explaining():
        store = comm.store()
        barrier = comm.cached("agreement", lambda: StoreBarrier(store, comm.size, _fresh_prefix(comm, watch)))
        barrier.next_round()
        first_key = barrier.add_key("first")
        try:
            mine = describe()
            first = store.compare_set(first_key, "", mine).decode()
            if first != mine:
                raise ValueError(f"ranks disagree: this one passed {mine}, another {first}. Pass the same on each.")
        except Exception as error:  # whatever it is, the other ranks must hear of it or they would wait for ever
            cause = error
            barrier.decide(_as_fault(error, comm.rank))
        barrier.arrive()
        result = barrier.wait(watch)
        if result == PASSED:
            return
        if result.startswith(GAVE_UP):
            raise watch.error(result) from cause
        # The store may end with the first process that raises, so none does until all have read the fault.
        barrier.next_round()
        barrier.arrive()
        barrier.wait(watch)
    raise _as_error(result) from cause


def _fresh_prefix(comm: Comm, watch: PeerWatch) -> str:
    """A prefix that no earlier run has used, the same on every rank.

    torchrun keeps its store when it restarts the ranks, so any key that is already there may be a dead rank's. Each
    rank therefore draws a new ticket, and trusts only rank 0's answer to that ticket.
    """
    store = comm.store()
    if comm.rank:
        answer = watch.read(store, f"mxshard/answer/{store.add('mxshard/tickets', 1)}")
        if answer.startswith(GAVE_UP):
            raise watch.error(answer)
        store.add(f"{answer}/joined", 1)
        return answer
    prefix = f"mxshard/{uuid.uuid4().hex}"
    answered = 0
    reasons: list[str] = []
    with watch.watching(reasons.append):
        while store.add(f"{prefix}/joined", 0) < comm.size - 1:
            if reasons:
                raise watch.error(reasons[0])
            drawn = store.add("mxshard/tickets", 0)
            for ticket in range(answered + 1, drawn + 1):
                store.set(f"mxshard/answer/{ticket}", prefix)
            answered = drawn
            time.sleep(0.002)
    return prefix
