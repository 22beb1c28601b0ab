"""Saying why a rank may be stuck, while it is stuck."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

PATIENCE = 60.0  # seconds; well under the timeouts of gloo and NCCL


@contextlib.contextmanager
def warn_if_slow(message: str) -> Iterator[None]:
    """Warns from another thread, since the caller's is held by a collective."""
    timer = threading.Timer(PATIENCE, warnings.warn, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
