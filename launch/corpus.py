"""The text to train on, and the batch of it that each step takes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

MAX_BYTES = 1 << 28
_PIECE = 1 << 20  # characters encoded at a time; a tokenizer takes a hundred bytes of memory for each

Encoder = Callable[[str], list[int]]


def read_text(path: Path | None, encoding: str) -> str:
    """A file's text, or else the topics of Python's language reference."""
    if path is None:
        return "\n".join(topics.values())
    if not path.is_file():
        raise FileNotFoundError(f"--text {path} is missing, or is not a file; check the path")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"--text {path} has {size:,} bytes, and the limit is {MAX_BYTES:,}; pass a part of it")
    advice = "save it as UTF-8, or pass its --encoding, such as utf-16 or cp1252"
    try:
        text = path.read_text(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a text encoding; try utf-8, utf-16 or cp1252") from error
    except UnicodeError as error:
        raise ValueError(f"--text {path} is not {encoding} text ({error}); {advice}") from error
    if "\0" in text:
        raise ValueError(f"--text {path} holds NUL characters, so it is not {encoding} text; {advice}")
    return text.removeprefix("\N{BYTE ORDER MARK}")


class Corpus:
    """Windows of tokens, drawn from the seed and the step alone: the same after a restart, and at any world size."""

    def __init__(self, text: str, encode: Encoder, seq_len: int, seed: int) -> None:
        pieces = [np.array(encode(text[at : at + _PIECE]), np.int32) for at in range(0, len(text), _PIECE)]
        if (count := sum(map(len, pieces))) <= seq_len:
            raise ValueError(f"--text has {count} tokens, too few for --seq-len {seq_len}; lower it, or pass more text")
        self.tokens, self._seq_len, self._seed = np.concatenate(pieces), seq_len, seed
        self.digest = hashlib.sha256(self.tokens.data).hexdigest()[:16]

    def batch(self, step: int, size: int) -> Tensor:
        """[size, seq_len + 1] tokens: each row is the inputs and, one further on, the targets."""
        starts = np.random.default_rng([self._seed, step]).integers(len(self.tokens) - self._seq_len, size=(size, 1))
        return torch.from_numpy(self.tokens[starts + np.arange(self._seq_len + 1)]).long()
