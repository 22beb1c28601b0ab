"""Held-out loss with each of mxshard's options, against BF16 from the same seeds.

    python -m benchmarks.held_out_loss
    python -m benchmarks.held_out_loss --experts
    python -m benchmarks.held_out_loss --fine-tune HuggingFaceTB/SmolLM2-135M

A byte-level Llama of 26M parameters trains from scratch, or a Llama from the hub is fine-tuned, on the Python
source of the installed torch. Four data ranks are simulated in one process.
"""

from __future__ import annotations

import argparse
import copy
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.simulated_ranks import Casting, SimulatedRanks, next_token_loss
from benchmarks.steps import save
from launch.llama import Llama, LlamaConfig

CONFIG = LlamaConfig(256, 512, 8, 8, 8, 1408)
RANKS, LENGTH, STRETCH = 4, 512, 8192
PERTURBED, PERTURBATION = "BF16, perturbed start", 1e-3  # relative; a quarter of BF16's rounding
SET_UPS = {
    "BF16": Casting(),
    "weights and gradients": Casting(True, True),
    "weights, gradients and FP8": Casting(True, True, True),
    PERTURBED: Casting(),
    "weights": Casting(True),
}


class Schedule(NamedTuple):
    steps: int
    warm_up: int
    batch: int  # of one rank
    rate: float  # at its peak, from which it falls to zero
    evaluations: tuple[int, ...]


FROM_SCRATCH = Schedule(1500, 500, 8, 1e-3, (1500,))  # with a warm-up of 100 steps, BF16 ends 2% higher
FINE_TUNING = Schedule(300, 20, 2, 2e-4, (0, 30, 100, 300))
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
        for block in self._ranks.model.layers:
            block.compile(fullgraph=True, dynamic=False)
        self._optimizer = torch.optim.AdamW(
            self._masters.parameters(), self._rate, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=True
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
    def held_out_loss(self, text: Tensor) -> float:
        torch.cuda.synchronize()
        self._ranks.publish()
        batches = torch.arange(0, len(text) - LENGTH, LENGTH, device="cuda").split(32)[:-1]
        return statistics.mean(next_token_loss(self._ranks.model, _windows(text, each)).item() for each in batches)

    def _train(self) -> None:
        steps, warm_up, _, rate, _ = self._schedule
        self._ranks.backward(_windows(self._text, self._starts.index_select(0, self._step)[0]).unbind())
        nn.utils.clip_grad_norm_(self._masters.parameters(), 1.0)
        self._step += 1
        self._rate.copy_(rate * torch.minimum(self._step / warm_up, (steps - self._step) / (steps - warm_up))[0])
        self._optimizer.step()


def _losses(runs: dict[str, Run], schedule: Schedule, held_out: Tensor) -> dict[str, list[float]]:
    losses: dict[str, list[float]] = {name: [] for name in runs}
    for step in range(schedule.steps + 1):
        for name, run in runs.items():
            if step in schedule.evaluations:
                losses[name].append(round(run.held_out_loss(held_out), 5))
            if step < schedule.steps:
                run.step()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.held_out_loss", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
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
    results: dict[str, Any] = {"schedule": schedule._asdict(), "tokens": [len(training), len(held_out)], "seeds": []}
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        start = pretrained if args.fine_tune else _with_experts(Llama(CONFIG)) if args.experts else Llama(CONFIG)
        runs = {name: Run(name, start, seed, schedule, training) for name in args.set_ups}
        results["seeds"].append(_losses(runs, schedule, held_out))
        print(f"Seed {seed}: {results['seeds'][-1]}", flush=True)
        file = "fine-tuning.json" if args.fine_tune else f"held-out-loss{'-experts' * args.experts}.json"
        save(args.output / file, results)


if __name__ == "__main__":
    main()
