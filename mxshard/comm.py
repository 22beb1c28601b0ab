"""The collectives that mxshard uses, and how ranks come to raise an error together."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_rounds: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def _collective(name: str, name_in_torch_2_11: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, name_in_torch_2_11)


class Comm:
    """A process group; with none initialised, a world of this one process."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this rank is not a member of group; make the call on the group's ranks only")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup or None (of a mesh: mesh.get_group()); got {group!r}")
        self.group = dist.group.WORLD if group is None and dist.is_initialized() else group
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())

    def devices(self) -> list[str]:
        """The device types that the group's backend carries."""
        if self.size == 1:
            return ["cpu", "cuda"]
        return [pair.partition(":")[0] for pair in dist.get_backend_config(self.group).split(",")]

    def check_device(self, name: str, device: torch.device) -> None:
        if device.type not in self.devices():
            raise ValueError(
                f"{name} is on device {device}, which the group's backend ({dist.get_backend(self.group)}) cannot "
                "carry; move it, or pass a group that can"
            )

    def max(self, values: torch.Tensor) -> None:
        """An in-place MAX all-reduce. Integers only: backends lose the NaN of floats."""
        assert not values.is_floating_point()
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group)

    def sum(self, values: torch.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(values, group=self.group)

    def broadcast(self, values: torch.Tensor, device: torch.device) -> None:
        """Overwrites `values` with rank 0's, sent as bytes from `device`."""
        if self.size > 1 and values.numel():
            sent = values.to(device).contiguous()
            dist.broadcast(sent.view(-1).view(torch.uint8), group=self.group, group_src=0)
            if sent is not values:
                values.copy_(sent)

    def gather(self, packet: torch.Tensor) -> torch.Tensor:
        """Every rank's flat tensor, end to end."""
        if self.size == 1:
            return packet
        packets = packet.new_empty(self.size * packet.numel())
        _collective("all_gather_single", "all_gather_into_tensor")(packets, packet, group=self.group)
        return packets

    def reduce_scatter(self, share: torch.Tensor, whole: torch.Tensor) -> dist.Work | None:
        """Starts summing `whole` over the ranks, of which this rank's `share` is kept."""
        if self.size == 1:
            share.copy_(whole)
            return None
        return _collective("reduce_scatter_single", "reduce_scatter_tensor")(
            share, whole, group=self.group, async_op=True
        )

    def share(self, value: T, device: torch.device | None = None) -> list[T]:
        """Every rank's picklable value. NCCL sends it from `device`, or else from the current one."""
        values = [value] * self.size
        if self.size > 1:
            with torch.cuda.device(device) if device and device.type == "cuda" else contextlib.nullcontext():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, check: Callable[[], T], device: torch.device | None = None) -> list[T]:
        """Every rank's result of `check`. If it raised on any rank, all of them raise."""
        if self.size == 1:
            return [check()]
        result, fault = _attempt(check)
        outcomes = self.share((result, self._describe(fault)), device)
        for _, report in outcomes:
            _raise_report(report, fault)
        return [result for result, _ in outcomes]

    def agree_on_host(self, check: Callable[[], str]) -> None:
        """Raises on all ranks unless `check` returns the same text on each.

        It goes through the group's key-value store, so it adds no collective and never waits for a device.
        """
        if self.size == 1:
            check()
            return
        assert self.group is not None
        store, turn = self.group.get_group_store(), next(_rounds.setdefault(self.group, itertools.count()))
        first, faults, arrived, verdict = _keys(turn)
        mine, fault = _attempt(check)
        if fault is None and (theirs := store.compare_set(first, "", mine).decode()) != mine:
            fault = ValueError(f"ranks disagree: this one passed {mine}, another {theirs}. Pass the same on each.")
        if fault is not None:
            store.set(faults, self._describe(fault))
        if store.add(arrived, 1) == self.size:
            for key in _keys(turn - 1):
                store.delete_key(key)
            store.set(verdict, store.get(faults).decode() if store.check([faults]) else "")
        store.wait([verdict], self.group._get_backend(torch.device(self.devices()[0])).options._timeout)
        _raise_report(store.get(verdict).decode() or self._describe(fault), fault)

    def _describe(self, fault: Exception | None) -> str:
        return "" if fault is None else f"{type(fault).__name__} rank {self.rank}: {fault}"


def check_same(what: str, values: list[Any]) -> None:
    """Raises unless every rank's value equals rank 0's."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"ranks disagree on {what}: rank 0 has {values[0]}, rank {rank} has {value}. Use the same."
            )


def _keys(turn: int) -> list[str]:
    return [f"mxshard/{turn}/{key}" for key in ("first", "faults", "arrived", "verdict")]


def _attempt(check: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return check(), None
    except Exception as fault:  # whatever it is, the other ranks must hear of it or they would wait for ever
        return None, fault


def _raise_report(report: str, cause: Exception | None) -> None:
    if report:
        kind, _, message = report.partition(" ")
        raise {"TypeError": TypeError, "ValueError": ValueError}.get(kind, RuntimeError)(message) from cause
