"""The text that losses are measured on: the Python source of the installed torch."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers

_STRETCH = 8192
_FILES_FOR_EACH_LEARNED_FROM = 10


class Corpus(NamedTuple):
    """Every twentieth stretch of tokens is held out, so that both parts come from all over the text."""

    training: np.ndarray
    held_out: np.ndarray


@functools.cache
def read_corpus(vocabulary: int | str, most_files: int | None = None) -> Corpus:
    """`vocabulary` is the size of one to learn from the text, or a pretrained model that has one."""
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))[:most_files]
    texts = [path.read_text("utf-8") for path in files]
    if isinstance(vocabulary, str):
        tokenizer = transformers.AutoTokenizer.from_pretrained(vocabulary).backend_tokenizer
    else:
        learner = tokenizers.ByteLevelBPETokenizer()
        learner.train_from_iterator(texts[::_FILES_FOR_EACH_LEARNED_FROM], vocabulary, show_progress=False)
        tokenizer = tokenizers.Tokenizer.from_str(learner.to_str())
    tokens = np.concatenate([np.array(each.ids, np.int32) for each in tokenizer.encode_batch_fast(texts)])
    stretches = torch.from_numpy(tokens).unfold(0, 20 * _STRETCH, 20 * _STRETCH)
    return Corpus(stretches[:, _STRETCH:].flatten().numpy(), stretches[:, :_STRETCH].flatten().numpy())
