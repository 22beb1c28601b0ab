"""Reads large tensors from files to a device, in several threads.

transformers reads a model that it quantizes in one thread, and safetensors into new pageable memory. Either would make
the load slower than one in BF16.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SMALLEST = 1 << 16  # bytes of a tensor that is worth it
_STAGED = 1 << 24  # bytes that travel to a GPU while the next are read
_THREADS = 8
_SMALLEST_PIECE = 1 << 19  # bytes of a thread


class Reader:
    """It reads only inside `reading_to`."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._files: dict[Path, tuple[int, int, dict[str, Any]]] = {}  # its descriptor, its data's start, its header

    @contextlib.contextmanager
    def reading_to(self, device: torch.device) -> Iterator[None]:
        self.device = device
        with contextlib.ExitStack() as self._opened, ThreadPoolExecutor(_THREADS) as self._threads:
            self._opened.callback(self._files.clear)
            yield

    def bytes_of(self, path: Path, name: str) -> Tensor:
        """Those of one tensor, from a file that safetensors has checked."""
        descriptor, data, header = self._open(path)
        start, stop = header[name]["data_offsets"]
        result = torch.empty(stop - start, dtype=torch.uint8, device=self.device)
        if not result.is_cuda:
            self._fill(result, path, descriptor, data + start)
            return result
        with torch.cuda.device(result.device):
            for number, part in enumerate(result.split(_STAGED)):
                # torch reuses pinned memory once the copy from it has ended.
                staged = torch.empty(len(part), dtype=torch.uint8, device="cpu", pin_memory=True)
                self._fill(staged, path, descriptor, data + start + number * _STAGED)
                part.copy_(staged, non_blocking=True)
        return result

    def _open(self, path: Path) -> tuple[int, int, dict[str, Any]]:
        if path not in self._files:
            file = self._opened.enter_context(path.open("rb"))
            length = int.from_bytes(file.read(8), "little")
            self._files[path] = file.fileno(), 8 + length, json.loads(file.read(length))
        return self._files[path]

    def _fill(self, tensor: Tensor, path: Path, descriptor: int, offset: int) -> None:
        memory, read = tensor.numpy().data, functools.partial(_read, path, descriptor)
        length = max(len(memory) // _THREADS + 1, _SMALLEST_PIECE)
        starts = range(length, len(memory), length)
        others = [self._threads.submit(read, memory[start:][:length], offset + start) for start in starts]
        read(memory[:length], offset)
        for other in others:
            other.result()


def _read(path: Path, descriptor: int, memory: memoryview, offset: int) -> None:
    while memory:
        if not (count := os.preadv(descriptor, [memory], offset)):
            raise ValueError(f"{path} was truncated while it was read; get a whole copy")
        memory, offset = memory[count:], offset + count
