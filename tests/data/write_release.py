"""Writes the fixtures of a release: `python write_release.py CHECKOUT`, in an empty folder."""

import pickle
import sys
from pathlib import Path

CHECKOUT, HERE = Path(sys.argv[1]), Path.cwd()
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests"), str(CHECKOUT / "tests/support"), str(CHECKOUT / "launch")]

import torch  # noqa: E402

import mxshard as mx  # noqa: E402

WEIGHT = torch.arange(33 * 40.0).view(33, 40) / 7 - 90


def save_zero():
    model = torch.nn.Linear(40, 33, bias=False)
    model.weight.data = WEIGHT.clone()
    optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, lr=0.5, momentum=0.5)
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), HERE / f"zero-rank-{torch.distributed.get_rank()}.pt")


def save_exports():
    model = torch.nn.Sequential(torch.nn.Linear(32, 33, bias=False))
    model[0].weight.data = WEIGHT[:, :32].clone()
    reports = mx.export(model, HERE / "export"), mx.ZeroOptimizer(model, torch.optim.SGD).report()
    (HERE / "reports.pickle").write_bytes(pickle.dumps(reports))


def save_other_objects():
    """Every other public class that can be pickled."""
    shard = mx.Shard(WEIGHT[:2].clone(), (2, 40))
    optimizer = mx.ZeroOptimizer(torch.nn.Linear(32, 33, bias=False), torch.optim.SGD)
    objects = {"shard": shard, "cast": mx.ShardCaster([shard], mx.SQUARE).cast()[0], "report": optimizer.report()}
    if hasattr(optimizer, "health"):
        objects["health"] = optimizer.health()
    torch.save(objects, HERE / "others.pt")


def save_four_bits():
    tensors = {name: mx.quantize(WEIGHT[:, :39].clone(), getattr(mx, name)) for name in ("NVFP4", "MXFP4")}
    (HERE / "four-bits.pickle").write_bytes(pickle.dumps(tensors))
    torch.save(tensors, HERE / "four-bits.pt")
    mx.save_quantized(HERE / "four-bits.safetensors", tensors)


def save_a_model_that_held_bytes():
    model = torch.nn.Sequential(torch.nn.Linear(32, 33, bias=False).requires_grad_(False), torch.nn.Linear(33, 2))
    model[0].weight.data = WEIGHT[:, :32].clone()
    mx.ZeroOptimizer(model, torch.optim.SGD, frozen="mxfp8").remove()
    torch.save(model, HERE / "model.pt")


def save_frozen_experts():
    """They are stored as [inputs, outputs], as gpt-oss's are."""
    states = {}
    for frozen in ("nvfp4", "mxfp4"):
        model = torch.nn.ModuleDict({"experts": torch.nn.Module(), "head": torch.nn.Linear(2, 2)})
        model.experts.is_transposed = True
        model.experts.down_proj = torch.nn.Parameter(WEIGHT[None, :32, :32].sin(), requires_grad=False)
        states[frozen] = mx.ZeroOptimizer(model, torch.optim.SGD, frozen=frozen).state_dict()
    torch.save(states, HERE / "zero-experts.pt")


def shrink_the_built_in_model():
    import llama

    llama.LlamaConfig.__init__.__defaults__ = 256, 32, 1, 2, 2, 32, 10_000.0


if __name__ == "__main__":
    from programs import forked
    from ranks import run_ranks

    assert Path(mx.__file__).is_relative_to(CHECKOUT)
    recipe = mx.Recipe(("rowwise", "square"), torch.float8_e5m2, "floor", torch.bfloat16)
    objects = {"recipe": recipe, "tensor": mx.quantize(WEIGHT, recipe), "plane": mx.quantize(WEIGHT, recipe).square}
    (HERE / "objects.pickle").write_bytes(pickle.dumps(objects))
    torch.save(objects, HERE / "objects.pt")
    run_ranks(2, save_zero)
    save_other_objects()
    if hasattr(mx, "NVFP4"):
        save_four_bits()
        save_a_model_that_held_bytes()
        save_frozen_experts()
    if hasattr(mx, "export"):
        save_exports()
    (HERE / "text.txt").write_text("The ferry leaves at dawn, and comes back at dusk.\n")
    for parallel in ("fsdp", "zero"):
        options = "--parallel", parallel, "--batch", 2, "--seq-len", 8, "--text", HERE / "text.txt"
        saving = "--steps", 2, "--checkpoint", f"train-{parallel}"
        logging = "--steps", 4, "--log-file", f"train-{parallel}.log"
        for run in (saving, logging):
            forked(2, CHECKOUT / "launch/train.py", *options, *run, before=shrink_the_built_in_model).ok()
