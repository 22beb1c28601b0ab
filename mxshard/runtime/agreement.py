"""How ranks raise an error together, so that none is left waiting in a collective.

`agree` uses collectives, and is for set-up. `agree_through_store` uses none, and is for calls made at every step.
"""

from __future__ import annotations

import datetime
import hashlib
import itertools
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from mxshard.runtime.comm import Comm
from mxshard.runtime.shutdown import wait_for_gloo_at_exit

Result = TypeVar("Result")
Facts = Mapping[str, object]  # what must be the same on every rank, by a name that fits "ranks disagree on ..."

_SHARED_ERRORS = TypeError, ValueError, OSError  # any other is raised as a RuntimeError

# For each group, the prefix of its keys in the store, and the numbers of its rounds.
_rounds: weakref.WeakKeyDictionary[Any, tuple[str, Iterator[int]]] = weakref.WeakKeyDictionary()


class _Fault(NamedTuple):
    """An error in a form that can be sent to other ranks."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception, rank: int) -> _Fault:
        kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
        return cls(kind.__name__, f"on rank {rank}: {error}")

    def error(self) -> Exception:
        kinds = {kind.__name__: kind for kind in _SHARED_ERRORS}
        return kinds.get(self.kind, RuntimeError)(self.message)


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
    result, cause, fault = None, None, None
    described: dict[str, str] = {}
    try:
        result = action()
        described = {name: str(value) for name, value in facts(result).items()}
    except Exception as error:  # whatever it is, the other ranks must hear of it or they would wait for ever
        cause, fault = error, _Fault.of(error, comms[0].rank)
    for comm in comms:
        fault = _first_fault(comm, fault, described, device)
    if fault is not None:
        raise fault.error() from cause
    return cast(Result, result)


def _first_fault(comm: Comm, fault: _Fault | None, facts: dict[str, str], device: torch.device | None) -> _Fault | None:
    """The lowest rank's fault, or else the first difference between the ranks' facts. The same on every rank."""
    digest = hashlib.sha256(repr(facts).encode()).digest()
    faults, digests = zip(*comm.share((fault, digest), device), strict=True)
    if any(faults):
        return next(filter(None, faults))
    other = next((rank for rank in range(comm.size) if digests[rank] != digests[0]), None)
    if other is None:
        return None
    shared = comm.share(facts if comm.rank in (0, other) else {}, device)
    return _Fault("ValueError", _describe_difference(shared[0], shared[other], other))


def _describe_difference(first: dict[str, str], other: dict[str, str], rank: int) -> str:
    for name in first | other:
        if first.get(name) != other.get(name):
            values = f"rank 0 has {first.get(name, 'none')}, rank {rank} has {other.get(name, 'none')}"
            return f"ranks disagree on {name}: {values}. Use the same on every rank."
    name = next(name for name, theirs in zip(first, other, strict=True) if name != theirs)
    return f"ranks disagree on the place of {name} in the order: see ranks 0 and {rank}. Use the same on every rank."


def agree_through_store(comm: Comm, describe: Callable[[], str]) -> None:
    """Raises on all ranks unless `describe` returns the same text on each.

    It goes through the group's key-value store, so it adds no collective and never waits for a device.
    """
    if comm.size == 1:
        describe()
        return
    assert comm.group is not None
    wait_for_gloo_at_exit()
    store = comm.group.get_group_store()
    timeout = comm.group._get_backend(torch.device(comm.devices()[0])).options._timeout
    if comm.group not in _rounds:
        _rounds[comm.group] = _fresh_prefix(comm, store, timeout), itertools.count()
    prefix, round_numbers = _rounds[comm.group]
    round_number = next(round_numbers)
    first_key, fault_key, arrived_key, verdict_key = _keys(prefix, round_number)
    cause = None
    try:
        mine = describe()
        first = store.compare_set(first_key, "", mine).decode()
        if first != mine:
            raise ValueError(f"ranks disagree: this one passed {mine}, another {first}. Pass the same on each.")
    except Exception as error:  # whatever it is, the other ranks must hear of it or they would wait for ever
        cause = error
        store.set(fault_key, " ".join(_Fault.of(error, comm.rank)))
    if store.add(arrived_key, 1) == comm.size:
        # Every rank has read the previous round's verdict by now.
        for key in _keys(prefix, round_number - 1):
            store.delete_key(key)
        store.set(verdict_key, store.get(fault_key).decode() if store.check([fault_key]) else "")
    store.wait([verdict_key], timeout)
    if verdict := store.get(verdict_key).decode():
        raise _Fault(*verdict.split(" ", 1)).error() from cause
    if cause is not None:
        raise cause


def _fresh_prefix(comm: Comm, store: dist.Store, timeout: datetime.timedelta) -> str:
    """A prefix that no earlier run has used, the same on every rank.

    torchrun keeps its store when it restarts the ranks, so any key that is already there may be a dead rank's. Each
    rank therefore draws a new ticket, and trusts only rank 0's answer to that ticket.
    """
    if comm.rank:
        answer_key = f"mxshard/answer/{store.add('mxshard/tickets', 1)}"
        store.wait([answer_key], timeout)
        prefix = store.get(answer_key).decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    prefix, answered = f"mxshard/{uuid.uuid4().hex}", 0
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{prefix}/joined", 0) < comm.size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"timeout after {timeout}: some ranks did not make this call; make it on all")
        drawn = store.add("mxshard/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"mxshard/answer/{ticket}", prefix)
        answered = drawn
        time.sleep(0.002)
    return prefix


def _keys(prefix: str, round_number: int) -> list[str]:
    return [f"{prefix}/{round_number}/{key}" for key in ("first", "fault", "arrived", "verdict")]
