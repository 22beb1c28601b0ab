"""The log of a run: one line of JSON for each step."""

from __future__ import annotations

import itertools
import json
from pathlib import Path


def rewind(path: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run will write again, and any line that was cut short."""
    with path.open("ab+") as file:
        file.seek(0)
        try:
            whole = (line for line in file if line.endswith(b"\n") or not line.startswith(b"{"))
            lines = [(json.loads(line)["step"], len(line)) for line in whole]
            file.truncate(sum(size for _, size in itertools.takewhile(lambda line: line[0] <= step, lines)))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"--log-file {path} holds something other than a log; name another file") from error


def append(path: Path, step: int, loss: float) -> None:
    with path.open("a") as file:
        print(json.dumps({"step": step, "loss": loss}), file=file)
