"""The time and the peak memory of `from_pretrained`, on random weights in the shape of Qwen3-30B-A3B.

    python -m benchmarks.loading --only nvfp4    # all 48 layers, with LoRA steps on 2,048 tokens; needs 19 GB of disk
    python -m benchmarks.loading --layers 4      # each kind of checkpoint, against transformers' own load in BF16

It uses a GPU if there is one. Each load has a process of its own, and finds its files in the page cache.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import save_file

import mxshard as mx
from benchmarks.timing import resident_bytes, restart_resident_peak, save

BASELINE = "bf16, by transformers"
# The format of each load's folder.
FORMATS = {BASELINE: "bf16", "bf16": "bf16", "fp8-block": "fp8-block", "nvfp4": "nvfp4"}
_SHAPE = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts_per_tok": 8, "head_dim": 128}
_SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4}
_STEPS = 3
_WRITERS = 4
_PAGE = 4096


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _write(args: argparse.Namespace, format: str, folder: Path) -> None:
    """Every layer is a copy of the first, in a file of its own."""
    config = transformers.Qwen3MoeConfig(
        **_SHAPE, num_hidden_layers=1, num_experts=args.experts, vocab_size=args.vocabulary
    )
    with torch.device(_device()):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if format == "bf16":
        entries = transformers.core_model_loading.revert_weight_conversion(model, model.state_dict())
    else:
        stream = mx.export_weights(model, format=format, experts="nvfp4" if format == "nvfp4" else None)
        entries, config.quantization_config = dict(stream), stream.report.quantization_config
    entries = {name: each.to("cpu", copy=True).contiguous() for name, each in entries.items()}
    config.update({"num_hidden_layers": args.layers, "dtype": "bfloat16", "architectures": [type(model).__name__]})
    config.save_pretrained(folder)

    def write_layer(layer: int) -> dict[str, str]:
        own = {name.replace("layers.0.", f"layers.{layer}."): each for name, each in entries.items()}
        own = {name: each for name, each in own.items() if not layer or "layers." in name}
        save_file(own, folder / f"layer-{layer}.safetensors", {"format": "pt"})
        return dict.fromkeys(own, f"layer-{layer}.safetensors")

    with ThreadPoolExecutor(_WRITERS) as writers:
        places = {name: file for each in writers.map(write_layer, range(args.layers)) for name, file in each.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _measure(args: argparse.Namespace, load: str, folder: Path) -> dict[str, Any]:
    device = _device()
    loader = transformers.Qwen3MoeForCausalLM if load == BASELINE else mx
    with torch.device("meta"):  # the first model of a process imports and sets up much
        transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=1))
    mx.quantize(torch.ones(128, 128, dtype=torch.bfloat16, device=device), mx.SQUARE)
    restart_resident_peak()
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    model = loader.from_pretrained(folder, device_map=device)
    held = [each for param in model.parameters() for each in _tensors_in(param)]
    for each in held:  # on the CPU, transformers only maps what it need not convert
        each.reshape(-1)[:: _PAGE // each.itemsize].max().item()
    figures: dict[str, Any] = {"seconds": round(time.perf_counter() - start, 2)}
    figures |= {"model_bytes": sum(each.nbytes for each in held), "host_peak": resident_bytes("VmHWM") - before}
    if device == "cuda":
        figures["device_peak"] = torch.cuda.max_memory_allocated()
    return figures | (_train(model, args.tokens) if load == "nvfp4" and args.tokens else {})


def _tensors_in(param: Any) -> list[torch.Tensor]:
    return [param.codes, param.scales] if hasattr(param, "codes") else [param.detach()]


def _train(model: Any, length: int) -> dict[str, Any]:
    """The peaks include the load."""
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    mx.enable(model.train())
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-4)
    tokens, losses = torch.randint(model.config.vocab_size, (1, length), device=model.device), []
    for _ in range(_STEPS):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    figures = {"losses": losses, "step_seconds": round(time.perf_counter() - start, 2)}
    if model.device.type == "cuda":
        figures["device_peak_with_steps"] = torch.cuda.max_memory_allocated()
        figures["reserved_peak_with_steps"] = torch.cuda.max_memory_reserved()
    return figures


def _started_process() -> ProcessPoolExecutor:
    """A fork starts sooner, but cannot use CUDA once an import has asked whether there is a GPU."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if _device() == "cuda" else "fork"))
    process.submit(_device)  # so that it imports while the files are written
    return process


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks.loading", None, __doc__, formatter_class=formatter)
    for name, default in {"layers": 48, "experts": 128, "vocabulary": 151936, "tokens": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=sorted({*FORMATS.values()}), default=list(FORMATS.values()))
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args = parser.parse_args()
    results = {name: getattr(args, name) for name in ("layers", "experts", "vocabulary", "tokens")}
    results["loads"] = {}
    processes = {load: _started_process() for load in FORMATS if FORMATS[load] in args.only}
    for format in dict.fromkeys(args.only):
        with tempfile.TemporaryDirectory() as folder:
            _write(args, format, Path(folder))
            torch.cuda.empty_cache()
            for load in (load for load in FORMATS if FORMATS[load] == format):
                with processes[load] as process:
                    measured = process.submit(_measure, args, load, Path(folder))
                if error := measured.exception():
                    traceback.print_exception(error)
                results["loads"][load] = {"failure": repr(error)} if error else measured.result()
                print(f"{load}: {results['loads'][load]}", flush=True)
                save(args.output / f"loading-{args.layers}.json", results)


if __name__ == "__main__":
    main()
