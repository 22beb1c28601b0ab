import json
import os
import re
import runpy
import shutil
import socket
import sys

import pytest
import torch
from programs import ROOT, command, forked, torchrun, truncate, zero_a_part
from safetensors.torch import load_file, save_file

from mxshard.compute import choice as compute

TRAIN = ROOT / "launch/train.py"
SMALL = "--batch", 3, "--seq-len", 16
TEXT = "The café by the river opens at dawn.\nIts owner bakes the bread herself, and sells it warm.\n" * 4
# Runs the script named after it. On torchrun's first attempt, rank 1 dies halfway through its file of step 4.
SABOTEUR = """
import os, runpy, signal, sys
from torch.distributed.checkpoint import FileSystemWriter

write = FileSystemWriter.write_data

def write_and_die(self, *args):
    result = write(self, *args)
    if (self.path.name, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("step-4.partial", "1", "0"):
        os.truncate(self.path / "__1_0.distcp", 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    return result

FileSystemWriter.write_data = write_and_die
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def losses(log):
    return {line["step"]: line["loss"] for line in map(json.loads, log.read_text().splitlines())}


def train(world, log, *args):
    forked(world, TRAIN, *SMALL, "--log", log, *args).ok()
    return losses(log)


@pytest.fixture(scope="module", params=["fsdp", pytest.param("zero", marks=pytest.mark.slow)])
def uninterrupted(request, tmp_path_factory):
    """The options of a mode, and its losses in six steps on two ranks."""
    args = "--parallel", request.param, "--steps", 6
    return args, train(2, tmp_path_factory.mktemp("run") / "log", *args)


def test_mxfp8_learns_like_bf16(uninterrupted, tmp_path):
    args, mxfp8 = uninterrupted
    bf16 = train(2, tmp_path / "log", *args, "--precision", "bf16")
    assert list(mxfp8) == [1, 2, 3, 4, 5, 6] and mxfp8[6] < mxfp8[1] - 0.3
    assert mxfp8 != bf16 and mxfp8 == pytest.approx(bf16, rel=0.005)


def test_a_job_killed_while_saving_restarts_to_the_same_loss(uninterrupted, tmp_path):
    (args, expected), script = uninterrupted, tmp_path / "saboteur.py"
    script.write_text(SABOTEUR)
    saving = "--checkpoint", "my run", "--save-every", 2, "--log-file", "log"
    out = torchrun(2, "--max-restarts", 1, script, TRAIN, *SMALL, *args, *saving, cwd=tmp_path).ok()
    assert "Resumed from my run/step-2" in out
    assert losses(tmp_path / "log") == expected and len((tmp_path / "log").read_text().splitlines()) == 6
    assert os.listdir(tmp_path / "my run") == ["step-6"]


def test_resuming_at_another_world_size(uninterrupted, tmp_path):
    (args, expected), saving = uninterrupted, ("--checkpoint", tmp_path / "run")
    train(2, tmp_path / "first", *args, *saving, "--steps", 3)
    resumed = train(3, tmp_path / "second", *args, *saving)
    assert resumed == pytest.approx({step: expected[step] for step in (4, 5, 6)}, rel=1e-3)


@pytest.mark.parametrize("parallel", ["fsdp", pytest.param("zero", marks=pytest.mark.slow)])
def test_8_bit_state_resumes_to_the_same_loss(parallel, tmp_path):
    args, saving = ("--parallel", parallel, "--optimizer-state", "8bit"), ("--checkpoint", tmp_path / "run")
    expected = train(2, tmp_path / "whole", *args, "--steps", 4)
    train(2, tmp_path / "log", *args, *saving, "--steps", 2)
    assert b"moments_low" in (tmp_path / "run/step-2/.metadata").read_bytes()
    assert train(2, tmp_path / "log", *args, *saving, "--steps", 4) == expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(1, folder / "log", "--steps", 1, "--checkpoint", folder / "run")
    return folder / "run"


def edit_manifest(step, **changes):
    manifest = json.loads((step / "run.json").read_text())
    manifest["version"] = changes.pop("version", manifest["version"])
    manifest["run"] |= changes
    (step / "run.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("args", "damage", "message"),
    [
        (["--precision", "bf16"], None, "precision mxfp8, not bf16"),
        (["--optimizer-state", "8bit"], None, "optimizer_state None, not 8bit"),
        (["--parallel", "zero"], None, "parallel fsdp, not zero"),
        ([], lambda step: edit_manifest(step, model="another"), "model another, not LlamaConfig"),
        ([], lambda step: edit_manifest(step, version=3), "format version 3"),
        ([], lambda step: truncate(step / "run.json"), "run.json is missing or damaged"),
        ([], lambda step: truncate(step / "__0_0.distcp"), "__0_0.distcp is missing or truncated"),
        ([], lambda step: zero_a_part(step / "__0_0.distcp"), "__0_0.distcp is damaged"),
        ([], lambda step: zero_a_part(step / ".metadata", 4), ".metadata is damaged"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(saved, tmp_path, args, damage, message):
    folder = shutil.copytree(saved, tmp_path / "run")
    if damage:
        damage(folder / "step-1")
    assert message in forked(2, TRAIN, *SMALL, "--checkpoint", folder, *args).refusal()
    assert os.listdir(folder) == ["step-1"]


def test_a_checkpoint_under_another_number_is_refused(saved, tmp_path):
    shutil.copytree(saved / "step-1", tmp_path / "step-7")
    assert "holds step 1; name it step-1" in forked(1, TRAIN, *SMALL, "--checkpoint", tmp_path).refusal()


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--checkpoint run/step-1", "names one step of a run; pass --checkpoint {}/run"),
        ("--checkpoint run/step-4", "names one step of a run; pass --checkpoint {}/run"),
        ("--checkpoint best", "pass a folder that holds it, or a link to it, as step-N"),
        ("--checkpoint config.json", "is not a folder"),
        ("--checkpoint new --log-file config.json", "holds something other than a log"),
        ("--log-file metrics.jsonl", "holds something other than a log"),
        ("--log-file link --text log", "is the --text"),
        ("--checkpoint run --log-file run/step-1/log", "--log-file {}/run/step-1/log is inside a checkpoint"),
        ("--checkpoint run --text run/step-1/run.json", "--text {}/run/step-1/run.json is inside a checkpoint"),
    ],
)
def test_paths_that_would_lose_work_are_refused(saved, tmp_path, args, message):
    shutil.copytree(saved, tmp_path / "run")
    shutil.copy(saved.with_name("log"), tmp_path)
    (tmp_path / "best").symlink_to("run/step-1")
    (tmp_path / "link").symlink_to("log")
    (tmp_path / "config.json").write_text('{"hidden_size": 64}')
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "accuracy": 0.5}\n')
    before, words = contents_of(tmp_path), [word if word[0] == "-" else tmp_path / word for word in args.split()]
    assert message.format(tmp_path) in forked(2, TRAIN, *SMALL, *words).refusal()
    assert contents_of(tmp_path) == before


def test_a_linked_step_resumes_and_its_target_stays(saved, tmp_path):
    before = contents_of(saved)
    (tmp_path / "step-1").symlink_to(saved / "step-1")
    (tmp_path / "log").write_text(saved.with_name("log").read_text() + '{"step": 2, "loss": 5.')
    assert list(train(1, tmp_path / "log", "--steps", 2, "--checkpoint", tmp_path)) == [1, 2]
    assert sorted(os.listdir(tmp_path)) == ["log", "step-2"] and contents_of(saved) == before


@pytest.mark.parametrize("ending", ["\r\n", "\n\n  \n", '\n{"st', '\n{"loss": 1.5, "step": 2}'])
def test_a_log_that_was_edited_or_cut_short_is_continued(tmp_path, ending):
    loss_log, path = runpy.run_path(str(ROOT / "launch/loss_log.py")), tmp_path / "log"
    path.write_text('{"step": 1, "loss": 2.5e-05}' + ending)
    loss_log["rewind"](path, 1)
    loss_log["append"](path, 2, 0.5)
    lines = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    assert lines == [{"step": 1, "loss": 2.5e-05}, {"step": 2, "loss": 0.5}]


def add_an_unused_tower():
    sys.path.insert(0, str(TRAIN.parent))
    import llama

    build = llama.Llama.__init__

    def build_with_a_tower(self, config):
        build(self, config)
        self.vision_tower = torch.nn.Linear(64, 64)

    llama.Llama.__init__ = build_with_a_tower


@pytest.mark.parametrize("parallel", ["fsdp", "zero"])
def test_a_parameter_that_gets_no_gradient_resumes_exactly(parallel, tmp_path):
    def run(log, steps, *args):
        options = *SMALL, "--parallel", parallel, "--steps", steps, "--log", tmp_path / log, *args
        forked(2, TRAIN, *options, before=add_an_unused_tower).ok()
        return losses(tmp_path / log)

    for steps in (1, 2, 4):
        resumed = run("resumed", steps, "--checkpoint", tmp_path / "run")
    assert resumed == run("uninterrupted", 4)


def test_changed_settings_are_noted_and_a_finished_run_is_left_alone(saved):
    out = forked(1, TRAIN, *SMALL, "--checkpoint", saved, "--steps", 1, "--lr", 0.5).ok()
    assert "Note: lr was 0.003 and is now 0.5" in out and "Step 1 is done already" in out


def test_text_as_windows_saves_it(tmp_path):
    results, path = [], tmp_path / "my text.txt"
    for encoding, newline, option in [
        ("utf-8", "\n", "utf-8"),
        ("utf-8-sig", "\r\n", "utf-8"),
        ("utf-16", "\r\n", "utf-16"),
    ]:
        path.write_text(TEXT, encoding, newline=newline)
        results.append(train(1, tmp_path / "log", "--steps", 1, "--text", path, "--encoding", option))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        (None, [], "text.txt is missing"),
        (b"", [], "has 0 tokens"),
        (TEXT.encode("cp1252"), [], "text.txt is not utf-8 text"),
        ("plain".encode("utf-16-le"), [], "text.txt holds NUL characters"),
        (2**28 + 1, [], "the limit is 268,435,456"),
        (TEXT.encode(), ["--encoding", "morse"], "--encoding morse is not"),
        (TEXT.encode(), ["--batch", 1], "each of the 2 ranks needs a sequence"),
        (TEXT.encode(), ["--lr", "nan"], "--lr must be"),
        (TEXT.encode(), ["--lr", 1e30], "diverged at step"),
        (TEXT.encode(), ["--log", "{}"], "is the --text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(tmp_path, content, args, message):
    path = tmp_path / "text.txt"
    if isinstance(content, int):
        path.touch()
        os.truncate(path, content)
    elif content is not None:
        path.write_bytes(content)
    assert message in forked(2, TRAIN, *SMALL, "--text", path, *(str(arg).format(path) for arg in args)).refusal()


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """A tiny GPT-2, which has Conv1D weights, a tied head and dropout."""
    import tokenizers
    import transformers

    folder, words = tmp_path_factory.mktemp("my model"), tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator([TEXT], vocab_size=280, show_progress=False)
    words.save(str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=300, n_positions=32, n_embd=48, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return "--model", folder, "--text", folder / "text.txt", "--lr", 0.02


def test_a_hugging_face_model_through_the_wrapper_and_resumed(gpt2, tmp_path):
    args = *SMALL, *gpt2, "--steps", 4, "--log", "the log"
    out = command("bash", ROOT / "launch/train.sh", *args, cwd=tmp_path, NPROC=1).ok()
    assert "Cast to MXFP8: 8" in out and "transformer.wte.weight" in out
    for steps in (2, 4):
        resumed = train(1, tmp_path / "log", *gpt2, "--steps", steps, "--checkpoint", tmp_path / "run")
    assert resumed == losses(tmp_path / "the log") and resumed[4] < resumed[1]


@pytest.mark.slow
def test_a_hugging_face_model_starts_alike_in_both_modes(gpt2, tmp_path):
    fsdp, zero = (train(2, tmp_path / "log", *gpt2, "--steps", 2, "--parallel", mode) for mode in ("fsdp", "zero"))
    assert zero == pytest.approx(fsdp, rel=1e-3)


def test_a_truncated_hugging_face_model_is_named(gpt2, tmp_path):
    folder = shutil.copytree(gpt2[1], tmp_path / "model")
    truncate(folder / "model.safetensors")
    assert f"{folder}/model.safetensors is truncated" in forked(1, TRAIN, "--model", folder).refusal()


@pytest.mark.slow
def test_a_hugging_face_model_that_lacks_a_weight_is_refused(gpt2, tmp_path):
    folder = shutil.copytree(gpt2[1], tmp_path / "model")
    tensors = load_file(gpt2[1] / "model.safetensors")
    del tensors["transformer.h.1.mlp.c_fc.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert "such as transformer.h.1.mlp.c_fc.weight" in forked(1, TRAIN, *SMALL, "--model", folder).refusal()


@pytest.mark.parametrize("page", ["launch/train.slurm", "docs/reference/programs.md"])
def test_the_slurm_example_has_a_sequence_for_each_rank(page):
    example = re.search(r"sbatch --nodes (\d+) --gpus-per-node (\d+) .* --batch (\d+)", (ROOT / page).read_text())
    nodes, gpus, batch = map(int, example.groups())
    assert batch >= nodes * gpus


def test_the_slurm_wrapper_with_stand_ins_for_slurm(saved, tmp_path):
    for name, body in {
        "scontrol": "echo localhost",
        "srun": 'echo "$TRITON_CACHE_DIR" >cache; shift; exec "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    job = {"SLURM_SUBMIT_DIR": ROOT, "SLURM_JOB_ID": 1, "SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_NODELIST": "localhost"}
    job |= {"SLURM_TMPDIR": tmp_path, "TRITON_CACHE_DIR": ""}
    args = shutil.copy(ROOT / "launch/train.slurm", tmp_path), *SMALL, "--steps", 1, "--log", "log"
    command("bash", *args, cwd=tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}", NPROC=1, PORT=port, **job).ok()
    assert losses(tmp_path / "log") == losses(saved.with_name("log"))
    assert (tmp_path / "cache").read_text().startswith(f"{tmp_path}/mxshard-triton-")


def count_small_layers_as_large():
    compute.SHORTEST_SIDE = 32


def test_fp8_compute_learns_like_decoded_weights(uninterrupted, tmp_path):
    (args, decoded), log = uninterrupted, tmp_path / "log"
    out = forked(2, TRAIN, *SMALL, *args, "--log", log, "--compute", "fp8", before=count_small_layers_as_large).ok()
    assert "128×128  FP8 GEMMs" in out and losses(log) != decoded and losses(log) == pytest.approx(decoded, rel=0.01)


def test_mxfp8_gradients_learn_like_exact_ones(uninterrupted, tmp_path):
    (args, exact), log = uninterrupted, tmp_path / "log"
    out = forked(2, TRAIN, *SMALL, *args, "--log", log, "--gradients", "mxfp8").ok()
    assert "MXFP8 gradients" in out and losses(log) != exact and losses(log) == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("option", [("--compute", "fp8"), ("--gradients", "mxfp8")])
def test_options_that_need_mxfp8_weights(option):
    assert "pass --precision mxfp8" in forked(1, TRAIN, *option, "--precision", "bf16").refusal()
