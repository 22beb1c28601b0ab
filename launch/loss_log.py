"""The log of a run: one line of JSON for each step."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path

_NUMBER = re.compile(rb"-?\d[\d.e+-]*")


def read_steps(path: Path) -> list[tuple[int, int]]:
    """The step and the length in bytes of each whole line. Raises unless the file is a log, or does not exist yet."""
    if not path.exists():
        return []
    if not path.is_file():
        raise ValueError(f"--log-file {path} is not a regular file; name one")
    try:
        with path.open("rb") as file:
            steps = [(_step_of(line), line) for line in file if not _was_cut_short(line)]
    except ValueError as error:
        raise ValueError(f"--log-file {path} holds something other than a log; name another file") from error
    return [(step, len(line)) for step, line in steps if line.endswith(b"\n")]


def _step_of(line: bytes) -> int:
    if line.isspace():
        return 0
    entry = json.loads(line)
    if not isinstance(entry, dict) or entry.keys() != {"step", "loss"} or not isinstance(entry["step"], int):
        raise ValueError("not a line of a log")
    return entry["step"]


def _was_cut_short(line: bytes) -> bool:
    """Whether this is the start of a line that `append` writes, without its end."""
    return b'{"step": 0, "loss": 0}'.startswith(_NUMBER.sub(b"0", line))


def rewind(path: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run will write again, and any line that was cut short."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--log-file {path} cannot be written: the folder {path.parent} is missing; create it")
    kept = itertools.takewhile(lambda line: line[0] <= step, read_steps(path))
    with path.open("ab") as file:
        file.truncate(sum(length for _, length in kept))


def append(path: Path, step: int, loss: float) -> None:
    with path.open("a") as file:
        print(json.dumps({"step": step, "loss": loss}), file=file)
