"""Held-out loss with each of mxshard's options, against BF16 from the same seeds.

    python -m benchmarks.held_out_loss
    python -m benchmarks.held_out_loss --experts
    python -m benchmarks.held_out_loss --fine-tune HuggingFaceTB/SmolLM2-135M --rates 2e-4 2e-5
    python -m benchmarks.held_out_loss --set-ups BF16 "8-bit state" "BF16, perturbed start" --beta2 0.95 0.999

A byte-level Llama of 26M parameters trains from scratch, or a Llama from the hub is fine-tuned, on the Python
source of the installed torch. Four data ranks are simulated in one process. A loss is that of the weights
as an export serves them, with BF16 products, unless its name says otherwise.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mxshard as mx
from benchmarks.simulated_ranks import Casting, SimulatedRanks, next_token_loss
from benchmarks.timing import save
from launch.llama import Llama, LlamaConfig

CONFIG = LlamaConfig(256, 512, 8, 8, 8, 1408)
RANKS, LENGTH, STRETCH = 4, 512, 8192
PERTURBED, PERTURBATION = "BF16, perturbed start", 1e-3  # relative; a quarter of BF16's rounding
SET_UPS = {
    "BF16": Casting(),
    "weights and gradients": Casting(mx.SQUARE, True),
    "weights, gradients and FP8": Casting(mx.SQUARE, True, True),
    PERTURBED: Casting(),
    "weights": Casting(mx.SQUARE),
    "NVFP4": Casting(mx.NVFP4),
    "MXFP4": Casting(mx.MXFP4),
    "8-bit state": Casting(),
    "weights, gradients, FP8 and 8-bit state": Casting(mx.SQUARE, True, True),
}
CAST_AFTERWARDS = "weights", "NVFP4", "MXFP4"  # the set-ups whose casts of BF16's fine-tune are evaluated too


class Schedule(NamedTuple):
    steps: int
    warm_up: int
    batch: int  # of one rank
    rate: float  # at its peak, from which it falls to zero
    beta2: float = 0.95


FROM_SCRATCH = Schedule(1500, 500, 8, 1e-3)  # with a warm-up of 100 steps, BF16 ends 2% higher
FINE_TUNING = Schedule(300, 20, 2, 2e-4)
_NAMES = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    **{f"self_attn.{name[0]}_proj": f"attention.{name}" for name in ("query", "key", "value", "out")},
}


def _files() -> list[Path]:
    return sorted(Path(torch.__file__).parent.rglob("*.py"))


def _bytes_of(files: list[Path]) -> Tensor:
    return torch.frombuffer(bytearray(b"".join(path.read_bytes() for path in files)), dtype=torch.uint8)


def _tokens_of(files: list[Path], tokenizer: Any) -> Tensor:
    encoded = tokenizer([path.read_text("utf-8") for path in files], verbose=False).input_ids
    return torch.tensor([token for tokens in encoded for token in (*tokens, tokenizer.eos_token_id)])


def _split(text: Tensor) -> tuple[Tensor, Tensor]:
    """To train on, and every twentieth stretch held out, so that both parts come from all over the text."""
    stretches = text.unfold(0, 20 * STRETCH, 20 * STRETCH)
    return stretches[:, STRETCH:].flatten(), stretches[:, :STRETCH].flatten()


def _as_our_llama(theirs: Any) -> Llama:
    """transformers' own forward pass waits for the device, which a CUDA graph cannot hold."""
    config, state = theirs.config, {}
    sizes = config.hidden_size, config.num_hidden_layers, config.num_attention_heads, config.num_key_value_heads
    ours = Llama(LlamaConfig(config.vocab_size, *sizes, config.intermediate_size, config.rope_parameters["rope_theta"]))
    if config.tie_word_embeddings:
        ours.lm_head.weight = ours.embed.weight
    for name, value in theirs.state_dict().items():
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        state[name] = value
    ours.load_state_dict(state)
    with torch.no_grad():
        torch.testing.assert_close(ours(tokens := torch.arange(32)[None]), theirs(tokens).logits, atol=0.01, rtol=0)
    return ours


def _with_experts(model: Llama) -> Llama:
    """Each MLP becomes Qwen3-MoE's, with 8 experts of half its width, of which a token takes 2."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    sizes = {"hidden_size": CONFIG.dim, "moe_intermediate_size": CONFIG.hidden // 2, "num_local_experts": 8}
    config = Qwen3MoeConfig(**sizes, num_experts_per_tok=2, norm_topk_prob=True, experts_implementation="grouped_mm")
    for block in model.layers:
        block.mlp = Qwen3MoeSparseMoeBlock(config)
    model.init_weights()
    return model


def _windows(text: Tensor, starts: Tensor) -> Tensor:
    return text[starts[..., None] + torch.arange(LENGTH + 1, device=text.device)].long()


class Run:
    """One model, whose step is a CUDA graph on a stream of its own, so that runs fill the GPU together."""

    def __init__(self, name: str, start: Llama, seed: int, schedule: Schedule, text: Tensor) -> None:
        torch.manual_seed(seed)
        self._masters, self._schedule, self._text = copy.deepcopy(start).cuda(), schedule, text
        with torch.device("cuda"):
            self._starts = torch.randint(len(text) - LENGTH, (schedule.steps, RANKS, schedule.batch))
            self._step, self._rate = torch.zeros(1, dtype=torch.int64), torch.tensor(0.0)
        for master in self._masters.parameters() if name == PERTURBED else ():
            master.data *= 1 + PERTURBATION * torch.randn_like(master)
        self._ranks = SimulatedRanks(self._masters, SET_UPS[name], RANKS)
        self._ranks.move_ties()
        for block in () if SET_UPS[name].products else self._ranks.model.layers:  # the compiler would unfuse them
            block.compile(fullgraph=True, dynamic=False)
        self._optimizer = (mx.AdamW if name.endswith("8-bit state") else torch.optim.AdamW)(
            self._masters.parameters(), self._rate, (0.9, schedule.beta2), weight_decay=0.1, fused=True, capturable=True
        )
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def step(self) -> None:
        if self._graph is not None:
            with torch.cuda.stream(self._stream):
                self._graph.replay()
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._train()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._train()

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def held_out_loss(self, text: Tensor, casting: Casting) -> float:
        torch.cuda.synchronize()
        (ranks := SimulatedRanks(self._masters, casting, RANKS)).publish()
        batches = torch.arange(0, len(text) - LENGTH, LENGTH, device="cuda").split(32)[:-1]
        return round(
            torch.stack([next_token_loss(ranks.model, _windows(text, each)) for each in batches]).mean().item(), 5
        )

    def _train(self) -> None:
        steps, warm_up, _, rate, _ = self._schedule
        self._ranks.backward(_windows(self._text, self._starts.index_select(0, self._step)[0]).unbind())
        nn.utils.clip_grad_norm_(self._masters.parameters(), 1.0)
        self._step += 1
        self._rate.copy_(rate * torch.minimum(self._step / warm_up, (steps - self._step) / (steps - warm_up))[0])
        self._optimizer.step()


def _evaluate(name: str, run: Run, held_out: Tensor, is_fine_tuned: bool) -> dict[str, float]:
    casting = SET_UPS[name]
    castings = {name: Casting(casting.recipe)}
    if casting.products:
        castings[f"{name}, with FP8 activations"] = casting
    if name == "BF16" and is_fine_tuned:
        castings |= {f"BF16, then {other}": SET_UPS[other] for other in CAST_AFTERWARDS}
    return {key: run.held_out_loss(held_out, each) for key, each in castings.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.held_out_loss", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", help="peak learning rates (default: the schedule's)")
    parser.add_argument("--beta2", type=float, nargs="+", default=[FROM_SCRATCH.beta2], help="default: %(default)s")
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=list(SET_UPS), metavar="NAME")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--experts", action="store_true", help="train a mixture of experts from scratch")
    models.add_argument("--fine-tune", metavar="MODEL", help="a Llama's name on the hub, or its folder")
    parser.add_argument("--output", type=Path, default=Path("results"), metavar="FOLDER")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    if args.fine_tune:
        from transformers import AutoTokenizer, LlamaForCausalLM

        pretrained = _as_our_llama(LlamaForCausalLM.from_pretrained(args.fine_tune, dtype=torch.float32))
        tokenizer, schedule = AutoTokenizer.from_pretrained(args.fine_tune), FINE_TUNING
        text = _tokens_of(_files(), tokenizer)
    else:
        text, schedule = _bytes_of(_files()), FROM_SCRATCH
    training, held_out = _split(text.cuda())
    results: dict[str, Any] = {"schedule": schedule._asdict(), "tokens": [len(training), len(held_out)], "runs": []}
    file = "fine-tuning.json" if args.fine_tune else f"held-out-loss{'-experts' * args.experts}.json"
    for seed, rate, beta2 in itertools.product(range(args.seeds), args.rates or [schedule.rate], args.beta2):
        torch.manual_seed(seed)
        start = pretrained if args.fine_tune else _with_experts(Llama(CONFIG)) if args.experts else Llama(CONFIG)
        runs = {
            name: Run(name, start, seed, schedule._replace(rate=rate, beta2=beta2), training) for name in args.set_ups
        }
        if args.fine_tune and "BF16" in runs and "before" not in results:
            results["before"] = _evaluate("BF16", runs["BF16"], held_out, True)
        for run in [*runs.values()] * schedule.steps:
            run.step()
        losses: dict[str, float] = {}
        for name in args.set_ups:
            losses |= _evaluate(name, runs.pop(name), held_out, bool(args.fine_tune))
        results["runs"].append({"seed": seed, "rate": rate, "beta2": beta2, "losses": losses})
        print(results["runs"][-1], flush=True)
        save(args.output / file, results)


if __name__ == "__main__":
    main()
