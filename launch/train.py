"""Trains a language model with its weights gathered in MXFP8 or BF16. Start it with torchrun, or with train.sh."""

from __future__ import annotations

import argparse
import hashlib
import math
import time
from pathlib import Path
from typing import Any

import final_export
import language_model
import loss_log
import torch
import torch.nn.functional as F
from checkpoints import Checkpoints, check_folder, would_remove
from corpus import Corpus, read_text
from language_model import LanguageModel
from parallel import FSDP, Zero

from mxshard.cli.export_options import add_export_options
from mxshard.cli.world import Parser, Refusal, World, positive, run
from mxshard.formats.recipe import SQUARE
from mxshard.optim.state import KINDS
from mxshard.policy.options import check_compute
from mxshard.runtime.nodes import node_size
from mxshard.storage.quantized_file import local_path

WARMUP_STEPS = 20
MAX_GRAD_NORM = 1.0


def make_parser() -> Parser:
    parser = Parser("train.py", __doc__)
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--parallel", choices=["fsdp", "zero"], default="fsdp", help=f"FSDP2 or ZeroOptimizer {default}")
    add("--precision", choices=["mxfp8", "bf16"], default="mxfp8", help=f"of the gathered weights {default}")
    add("--compute", choices=["decoded", "fp8", "auto"], default="decoded", help=f"of large linear layers {default}")
    add("--gradients", choices=["exact", "mxfp8"], default="exact", help=f"of the cast weights, as sent {default}")
    add("--ranks-per-node", type=positive, metavar="N", help="for --gradients mxfp8 (default: found from the hosts)")
    add("--optimizer-state", choices=KINDS, help="use mxshard.AdamW, with this state (default: torch's AdamW)")
    add("--model", metavar="NAME", help="a Hugging Face name or folder (default: a small built-in Llama)")
    add("--text", type=Path, metavar="FILE", help="default: Python's language reference")
    add("--encoding", default="utf-8", help=f"of --text {default}")
    add("--steps", type=positive, default=100, help=f"the step to stop after {default}")
    add("--batch", type=positive, default=16, help=f"sequences in a step, over all ranks {default}")
    add("--seq-len", type=positive, default=64, help=f"tokens in a sequence {default}")
    add(
        "--lr",
        type=float,
        help=f"reached after {WARMUP_STEPS} steps; then it falls as 1/sqrt(step) (default: 3e-3, or 5e-5 with --model)",
    )
    add("--seed", type=int, default=0, help=f"of the initial weights, the batches and dropout {default}")
    add("--log-file", "--log", type=Path, metavar="FILE", help="write each step's loss here, as JSON lines")
    add("--checkpoint", type=Path, metavar="FOLDER", help="save here, and resume from here")
    add("--save-every", type=positive, default=50, metavar="STEPS", help=f"the last step is saved too {default}")
    add("--export", type=Path, metavar="FOLDER", help="write the trained model here, quantized in --format")
    add_export_options(parser)
    return parser


def prepare(args: argparse.Namespace, world: World) -> tuple[LanguageModel, Corpus]:
    """Checks the arguments and reads what they name, on this rank alone."""
    if args.batch < world.size:
        raise ValueError(f"--batch is {args.batch}, but each of the {world.size} ranks needs a sequence; raise it")
    if args.compute != "decoded" and args.precision != "mxfp8":
        raise ValueError(
            f"--compute {args.compute} multiplies MXFP8 weights; pass --precision mxfp8, or leave --compute out"
        )
    if args.gradients == "mxfp8" and args.precision != "mxfp8":
        raise ValueError("--gradients mxfp8 is for MXFP8 weights; pass --precision mxfp8, or leave --gradients out")
    check_compute(args.compute, SQUARE, [world.device])
    if not 0 < args.lr < math.inf:
        raise ValueError(f"--lr must be a positive number; got {args.lr}")
    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}; got {args.seed}")
    args.export = args.export and local_path("--export", args.export)
    args.checkpoint = args.checkpoint and local_path("--checkpoint", args.checkpoint)
    text = read_text(args.text, args.encoding)
    torch.manual_seed(args.seed)
    if args.model is None:
        model = language_model.built_in()
    else:
        model = language_model.pretrained(args.model, args.seq_len, quiet=bool(world.rank))
    if not world.rank:
        final_export.check(args, model)
        check_outputs(args, model)
    return model, Corpus(text, model.encode, args.seq_len, args.seed)


def check_outputs(args: argparse.Namespace, model: LanguageModel) -> None:
    """Refuses a log or a checkpoint folder that would replace or remove another of the run's files."""
    if args.checkpoint:
        check_folder(args.checkpoint)
        paths = {"--text": args.text, "--model": model.folder, "--log-file": args.log_file, "--export": args.export}
        for option, path in paths.items():
            if path and would_remove(args.checkpoint, path):
                raise ValueError(f"{option} {path} is inside a checkpoint, which a later save removes; move it out")
    if args.log_file is None:
        return
    if args.text and args.log_file.exists() and args.log_file.samefile(args.text):
        raise ValueError(f"--log-file {args.log_file} is the --text; name another file")
    if args.checkpoint and args.log_file.resolve() == args.checkpoint.resolve():
        raise ValueError(f"--log-file {args.log_file} is the --checkpoint folder; name a file")
    loss_log.read_steps(args.log_file)


def describe(args: argparse.Namespace, model: LanguageModel, corpus: Corpus) -> dict[str, Any]:
    """Everything but the world size that decides the loss at a step."""
    shapes = repr([(name, tuple(parameter.shape)) for name, parameter in model.module.named_parameters()])
    keys = "parallel", "precision", "compute", "gradients", "optimizer_state", "batch", "seq_len", "lr", "seed"
    settings = {key: getattr(args, key) for key in keys}
    digests = {"shapes": hashlib.sha256(shapes.encode()).hexdigest()[:16], "text": corpus.digest}
    return {"model": model.name, **digests, **settings}


def train_step(
    step: int, args: argparse.Namespace, model: LanguageModel, parallel: FSDP | Zero, corpus: Corpus, world: World
) -> float:
    """Returns the loss over the whole batch."""
    # The schedule does not depend on --steps, nor dropout on earlier steps, so a run can be resumed and extended.
    for group in parallel.optimizer.param_groups:
        group["lr"] = args.lr * min(step / WARMUP_STEPS, math.sqrt(WARMUP_STEPS / step))
    torch.manual_seed(hash((args.seed, step, world.rank)))

    tokens = corpus.batch(step, args.batch)[world.rank :: world.size].to(world.device)
    logits = model.logits(tokens[:, :-1]).flatten(0, 1).float()
    share = F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="sum") / (args.batch * args.seq_len)
    (share * world.size).backward()  # gradients are averaged over the ranks
    norm = parallel.clip(MAX_GRAD_NORM)

    loss = share.detach().clone()
    world.comm.sum(loss)
    if not (loss + norm).isfinite():
        raise Refusal(f"diverged at step {step}: the loss is {loss:.4g} and the gradient norm {norm:.4g}; lower --lr")
    parallel.optimizer.step()
    parallel.optimizer.zero_grad()
    return loss.item()


def train(args: argparse.Namespace, world: World) -> None:
    if args.lr is None:
        args.lr = 3e-3 if args.model is None else 5e-5
    model, corpus = world.together(lambda: prepare(args, world))
    description = describe(args, model, corpus)
    world.check_same("the model or the text", description)
    size = sum(parameter.numel() for parameter in model.module.parameters())
    world.say(f"Training {args.model or 'the built-in Llama'} ({size:,} parameters) on {len(corpus.tokens):,} tokens")
    extras = {"fp8": ", FP8 GEMMs", "auto": ", FP8 GEMMs where they pay"}.get(args.compute, "")
    extras += ", MXFP8 gradients" * (args.gradients == "mxfp8")
    extras += f", {args.optimizer_state} optimizer state" if args.optimizer_state else ""
    world.say(f"{args.parallel}, {args.precision}{extras}, {world}")
    if args.gradients == "mxfp8":
        world.together(lambda: node_size(world.comm, args.ranks_per_node, world.device))

    options = {key: getattr(args, key) for key in ("compute", "gradients", "ranks_per_node", "optimizer_state")}
    parallel = (FSDP if args.parallel == "fsdp" else Zero)(model, args.precision == "mxfp8", world, **options)
    checkpoints = Checkpoints(args.checkpoint, description, world) if args.checkpoint else None
    done = checkpoints.resume(parallel.state_to_load) if checkpoints else 0
    if done < args.steps:
        run_steps(done, args, model, parallel, corpus, checkpoints, world)
    else:
        world.say(f"Step {done} is done already; raise --steps to train further")
    if args.export:
        final_export.write(args, model, parallel, world)


def run_steps(
    done: int,
    args: argparse.Namespace,
    model: LanguageModel,
    parallel: FSDP | Zero,
    corpus: Corpus,
    checkpoints: Checkpoints | None,
    world: World,
) -> None:
    if args.log_file:
        world.on_first(lambda: loss_log.rewind(args.log_file, done))

    start = time.perf_counter()
    with world.progress(initial=done, total=args.steps, unit="step") as bar:
        for step in range(done + 1, args.steps + 1):
            loss = train_step(step, args, model, parallel, corpus, world)
            if args.log_file and not world.rank:
                loss_log.append(args.log_file, step, loss)
            if checkpoints and (step % args.save_every == 0 or step == args.steps):
                checkpoints.save(parallel.state(), step)
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            bar.update()
            if step in (done + 1, args.steps) or step % max(args.steps // 10, 1) == 0:
                world.say(f"step {step:>{len(str(args.steps))}}  loss {loss:.4f}")
    seconds = time.perf_counter() - start
    rate = (args.steps - done) * args.batch * args.seq_len / seconds
    world.say(f"Finished in {seconds:.1f} s, at {rate:,.0f} tokens/s")


if __name__ == "__main__":
    run(make_parser(), train)
