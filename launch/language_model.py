"""The model to train, in FP32 on the CPU: the built-in Llama, or one of Hugging Face's causal language models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from corpus import Encoder
from llama import Llama, LlamaConfig
from torch import Tensor, nn

from mxshard.storage.checkpoint import open_source
from mxshard.storage.checkpoint_files import fetch
from mxshard.storage.model_config import read_fields, why_it_does_not_build

_HUB_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]


@dataclass(frozen=True)
class LanguageModel:
    name: str  # what a checkpoint knows it by
    module: nn.Module
    blocks: list[nn.Module]  # the units that FSDP2 gathers one at a time
    logits: Callable[[Tensor], Tensor]
    encode: Encoder
    folder: Path | None = None  # where it was read from
    tokenizer: Any = None


def built_in() -> LanguageModel:
    """Random weights, drawn from torch's seed. Its tokens are the bytes of UTF-8."""
    module = Llama(LlamaConfig())
    return LanguageModel(str(module.config), module, list(module.layers), module, lambda text: list(text.encode()))


def pretrained(name: str, seq_len: int, quiet: bool) -> LanguageModel:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f'--model needs transformers ({error}); in the checkout, run pip install ".[hf]"') from error
    if quiet:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
    folder = fetch(name, _HUB_FILES)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"--model {name} has no config.json; pass a folder written by save_pretrained")
    fields = read_fields(folder / "config.json")
    open_source(str(folder))  # unlike transformers, it names a file that is truncated, and refuses quantized weights
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        module, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # a model's own code raises errors of every kind
        cause = why_it_does_not_build(error, fields)
        raise ValueError(f"--model {name} does not load as a causal language model and tokenizer: {cause}") from error
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"--model {name} lacks {len(missing)} of its weights, such as {missing[0]}, which would start from random "
            "values; get a whole copy"
        )
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError(
            f"--model {name} has no tokenizer files; write them there with the tokenizer's save_pretrained"
        )
    if seq_len > (most := getattr(module.config, "max_position_embeddings", seq_len)):
        raise ValueError(f"--seq-len is {seq_len}, but {name} has {most} positions; lower it")
    return LanguageModel(
        str(folder.resolve()) if Path(name).exists() else name,
        module.train(),
        [child for child in module.modules() if type(child).__name__ in (module._no_split_modules or ())],
        lambda tokens: module(input_ids=tokens, use_cache=False).logits,
        lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False),
        folder,
        tokenizer,
    )
