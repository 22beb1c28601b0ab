"""What is measured of training steps. Whoever owns the loop calls `after_step`, which waits for the device."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import Row

_KERNELS_KEPT = 40


class Clock:
    """Times each step, in milliseconds. The peak of memory starts anew after `steps_before_the_peak`, if any."""

    def __init__(self, device: torch.device, steps_before_the_peak: int = 0) -> None:
        self.times: list[float] = []
        self._device = device
        self._steps_before_the_peak = steps_before_the_peak
        self._began = self._now()

    def _now(self) -> float:
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def after_step(self) -> None:
        self.times.append(round(1e3 * (self._now() - self._began), 1))
        if len(self.times) == self._steps_before_the_peak and self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self._began = time.perf_counter()


class Profiler:
    """Records the last of `STEPS`: the first makes the optimizer's state, and the second may still prepare things."""

    STEPS = 3

    def __init__(self, device: torch.device) -> None:
        self._clock = Clock(device)
        self._is_gpu = device.type == "cuda"
        activity = ProfilerActivity.CUDA if self._is_gpu else ProfilerActivity.CPU
        self._profile = torch.profiler.profile(activities=[activity])

    def after_step(self) -> None:
        self._clock.after_step()
        if len(self._clock.times) == self.STEPS - 1:
            self._profile.start()
        elif len(self._clock.times) == self.STEPS:
            self._profile.stop()

    def kernels(self) -> Row:
        """With copies and fills, the longest first. On the CPU, the operators."""
        microseconds: Counter[str] = Counter()
        launches: Counter[str] = Counter()
        for event in self._profile.events():
            if (event.device_type == DeviceType.CUDA) == self._is_gpu and not event.is_user_annotation:
                name = event.name.replace("at::native::", "").replace("(anonymous namespace)::", "")
                name = name.removeprefix("void ")[:120]
                microseconds[name] += event.time_range.elapsed_us() if self._is_gpu else event.self_cpu_time_total
                launches[name] += 1
        longest = microseconds.most_common(_KERNELS_KEPT)
        return {
            "gpu_ms": round(microseconds.total() / 1e3, 1),
            "launches": launches.total(),
            "kernels": [{"name": name, "ms": round(us / 1e3, 2), "launches": launches[name]} for name, us in longest],
        }


class ReceivedBytes(TorchDispatchMode):
    """What one rank receives from the others in all collectives, uncast weights and seams included."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.total = 0.0
        self._from_others = (ranks - 1) / ranks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            name = func.__name__.replace("all_", "all")
            size = sum(tensor.nbytes for tensor in tree_leaves(args[1] if "reduce_scatter" in name else args[0]))
            # mxshard's all-to-all holds no part for the rank itself.
            self.total += size if "alltoall" in name else size * self._from_others * (1 + ("allreduce" in name))
        return func(*args, **(kwargs or {}))
