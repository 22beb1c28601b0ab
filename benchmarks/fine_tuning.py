"""SFT and DPO from a BF16 checkpoint: in BF16, with mxshard, and with mxshard but the ties left in place.

    python -m benchmarks.fine_tuning --output docs/results/post-training.json

One rank trains FP32 masters under FSDP2, and computes in BF16. The task is to describe functions of Python's standard
library: the chosen answer is the first paragraph of the docstring, and the rejected one is another function's.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import importlib
import inspect
import platform
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mxshard as mx
from benchmarks.timing import save
from mxshard.weights.starts import preparing

BF16, TIES_LEFT = "BF16", "mxshard, ties left in place"
SET_UPS = BF16, "mxshard", TIES_LEFT
RATES, TINY_RATE, BETA = {"SFT": 1e-5, "DPO": 1e-6}, 1e-8, 0.1
EVALUATIONS = 0, 1, 2, 3, 5  # and then after every tenth step, and the last
_MODULES = """
    argparse ast base64 bdb bz2 calendar cmath cmd code codecs collections configparser contextlib csv dataclasses
    difflib dis doctest email.message email.utils filecmp fractions ftplib functools gzip heapq http.client
    http.cookiejar imaplib inspect ipaddress json logging logging.handlers lzma mailbox math mimetypes numbers optparse
    os pathlib pdb pickle pkgutil platform poplib pprint pydoc queue random re sched shlex shutil smtplib statistics
    string subprocess tarfile tempfile textwrap threading timeit tokenize traceback typing unittest.case urllib.parse
    uuid warnings weakref xml.dom.minidom xml.etree.ElementTree zipfile
"""
_IGNORED = -100


class Batch(NamedTuple):
    """Of the shape (chosen and rejected, pairs, tokens). `labels` has the next token, where that is of the answer."""

    tokens: Tensor
    labels: Tensor


def _descriptions() -> dict[str, str]:
    """Each distinct first paragraph, with the name of a function that has it."""
    names: dict[str, str] = {}
    for module in map(importlib.import_module, _MODULES.split()):
        members = {name: each for name, each in vars(module).items() if not name.startswith("_")}
        for name, member in list(members.items()):
            if inspect.isclass(member) and member.__module__ == module.__name__:
                members |= {f"{name}.{key}": each for key, each in vars(member).items() if not key.startswith("_")}
        for name, member in sorted(members.items()):
            if inspect.isroutine(member) and member.__doc__:
                paragraph = " ".join(inspect.cleandoc(member.__doc__).split("\n\n")[0].split())
                if 20 <= len(paragraph) <= 200:
                    names.setdefault(paragraph, f"{module.__name__}.{name}")
    return names


def _batch(examples: list[tuple[str, str]], tokenizer: Any, length: int, device: torch.device) -> Batch:
    """Each example's rejected answer is that of the example before it. Padding is on the right, so needs no mask."""
    tokens = torch.zeros(2, len(examples), length + 1, dtype=torch.int64)
    labels = torch.full_like(tokens, _IGNORED)
    for index, (paragraph, name) in enumerate(examples):
        question = [{"role": "user", "content": f"Describe the Python function {name}."}]
        prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        for side, answer in enumerate((paragraph, examples[index - 1][0])):
            text = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": answer}], tokenize=False)
            first, second = tokenizer([prompt, text.removeprefix(prompt)], add_special_tokens=False).input_ids
            row = torch.tensor((first + second)[: length + 1])
            tokens[side, index, : len(row)], labels[side, index, len(first) : len(row)] = row, row[len(first) :]
    return Batch(tokens[..., :-1].to(device), labels[..., 1:].to(device))


def _log_probabilities(model: nn.Module, batch: Batch, sides: int = 2) -> Tensor:
    """Of each whole answer."""
    logits = model(batch.tokens[:sides].flatten(0, 1), use_cache=False).logits.float()
    losses = F.cross_entropy(logits.flatten(0, 1), batch.labels[:sides].flatten(), reduction="none")
    return -losses.view_as(batch.labels[:sides]).sum(-1)


def _loss(model: nn.Module, batch: Batch, reference: Tensor | None = None) -> Tensor:
    """DPO's if the reference's log-probabilities are given, and otherwise SFT's."""
    if reference is None:
        return -_log_probabilities(model, batch, sides=1).sum() / (batch.labels[0] != _IGNORED).sum()
    chosen, rejected = _log_probabilities(model, batch) - reference
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


@contextlib.contextmanager
def _prepared(start: nn.Module, set_up: str) -> Iterator[nn.Module]:
    model, mesh = copy.deepcopy(start), init_device_mesh(next(start.parameters()).device.type, (1,))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    if set_up != BF16:
        mx.enable_fsdp(model)
    leave_ties = mock.patch.object(preparing, "move_off_ties", lambda *_: None)
    with leave_ties if set_up == TIES_LEFT else contextlib.nullcontext():
        yield model


def _train(model: nn.Module, rate: float, batches: list[Batch], references: list[Any]) -> dict[str, dict[int, float]]:
    """Both losses, by the number of steps taken before them. The last batch is the one that is held out."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=batches[0].tokens.is_cuda)
    training, held_out, steps = {}, {}, len(batches) - 1
    for step in range(steps + 1):
        if step in EVALUATIONS or step % 10 == 0 or step == steps:
            with torch.no_grad():
                held_out[step] = _loss(model, batches[-1], references[-1])
        if step < steps:
            loss = _loss(model, batches[step], references[step])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            training[step] = loss.detach()
    curves = {"training": training, "held_out": held_out}
    return {name: {step: round(loss.item(), 5) for step, loss in curve.items()} for name, curve in curves.items()}


def tiny_step(start: nn.Module, set_up: str, batch: Batch) -> dict[str, float]:
    """One batch's loss, on either side of a step that is far too small to teach anything."""
    with _prepared(start, set_up) as model:
        before, after = _train(model, TINY_RATE, [batch, batch], [None, None])["held_out"].values()
    return {"before": before, "after": after}


def _curves(start: nn.Module, method: str, batches: list[Batch]) -> dict[str, Any]:
    curves = {}
    references: list[Any] = [None] * len(batches)
    for set_up in SET_UPS:
        with _prepared(start, set_up) as model:
            # The reference is the policy before its first step, cast and all. Ties do not change that cast.
            if method == "DPO" and set_up != TIES_LEFT:
                with torch.no_grad():
                    references = [_log_probabilities(model, batch) for batch in batches]
                model.reshard()  # type: ignore[operator]  # or the optimizer would be given the gathered parameters
            curves[set_up] = _train(model, RATES[method], batches, references)
        print(f"{method}, {set_up}: held-out loss {curves[set_up]['held_out']}", flush=True)
    return curves


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME_OR_FOLDER")
    parser.add_argument("--output", type=Path, default=Path("results/post-training.json"), metavar="FILE")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=16, help="pairs in a step")
    parser.add_argument("--held-out", type=int, default=96, help="pairs that are held out")
    parser.add_argument("--tokens", type=int, default=96, help="the length to which examples are cut or padded")
    args, began = parser.parse_args(), time.perf_counter()
    examples = list(_descriptions().items())
    random.Random(0).shuffle(examples)
    if (needed := args.held_out + args.steps * args.batch) > len(examples):
        parser.error(f"{needed} examples are needed, and there are {len(examples)}; lower --steps or --batch")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    start = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    parts = [examples[first : first + args.batch] for first in range(args.held_out, needed, args.batch)]
    batches = [_batch(part, tokenizer, args.tokens, device) for part in (*parts, examples[: args.held_out])]
    results: dict[str, Any] = {
        "model": Path(args.model).name,
        "settings": {name: getattr(args, name) for name in ("steps", "batch", "held_out", "tokens")} | {"beta": BETA},
        "versions": {"python": platform.python_version(), "transformers": transformers.__version__},
        "rates": RATES | {"tiny_step": TINY_RATE},
        "tiny_step": {set_up: tiny_step(start, set_up, batches[0]) for set_up in SET_UPS},
    }
    print(f"One step at {TINY_RATE:g}: {results['tiny_step']}", flush=True)
    results["post-training"] = {method: _curves(start, method, batches) for method in RATES}
    save(args.output, results | {"seconds": round(time.perf_counter() - began, 1)})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
