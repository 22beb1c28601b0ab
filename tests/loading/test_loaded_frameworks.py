"""A loaded base under `Trainer`, TRL and `mxshard run`."""

import importlib.util
import sys

import oracle
import pytest
import torch
import torch.distributed as dist
from checkpoints import held_as_bytes, with_lora, write_checkpoint
from frameworks import act_as_launched, dataset, forget_earlier_accelerators, llama, set_up_accelerate
from programs import ROOT, command
from ranks import run_ranks
from safetensors.torch import load_file

import mxshard as mx

SCRIPT = """
import peft, torch, transformers

load = transformers.AutoModelForCausalLM.from_pretrained
model, other = load("base", use_cache=False), load("other")
print("as bytes:", [hasattr(each.model.layers[0].mlp.up_proj.weight, "codes") for each in (model, other)])
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (4, 4))]
args = transformers.TrainingArguments("run", max_steps=1, use_cpu=True)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
transformers.Trainer(model, args, train_dataset=rows).train()
for frozen in ("nothing", "model.embed_tokens.", "model.layers.0.", "model."):
    for name, param in (bare := load("base")).named_parameters():
        param.requires_grad &= not name.startswith(frozen)
    try:
        transformers.Trainer(bare, args, train_dataset=rows).train()
        print(f"{frozen} trains")
    except ValueError as error:
        print(error)

model.save_pretrained("base")
resumed = load("base")
assert hasattr(resumed.model.layers[0].mlp.up_proj.weight, "codes")
for name, param in resumed.named_parameters():
    param.requires_grad = "lora_" in name
transformers.Trainer(resumed, args, train_dataset=rows).train()
transformers.Trainer(model.merge_and_unload().requires_grad_(), args, train_dataset=rows).train()
"""
MERGING = """
import peft, torch, transformers

base = transformers.AutoModelForCausalLM.from_pretrained("base")
model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (4, 4))]
args = transformers.TrainingArguments("run", max_steps=1, learning_rate=0.01, use_cpu=True)
transformers.Trainer(model, args, train_dataset=rows).train()
model.save_pretrained("adapter")
try:
    model.merge_adapter()  # training may go on after it, so mxshard stays on
except RuntimeError as error:
    print(error)
model.merge_and_unload().save_pretrained("merged")
"""


def test_run_loads_the_base_frozen(tmp_path):
    write_checkpoint(llama().bfloat16(), tmp_path / "base", "block")
    llama().save_pretrained(tmp_path / "other")
    (tmp_path / "job.py").write_text(SCRIPT)
    output = command(
        sys.executable, "-m", "mxshard", "run", "--load-frozen", "job.py", cwd=tmp_path, PYTHONPATH=ROOT
    ).ok()
    assert "as bytes: [True, False]" in output and "Cast to block FP8: 14" in output
    assert output.count("would train only the embeddings") == 3 and "model. trains" in output
    assert (tmp_path / "run/checkpoint-1/adapter_model.safetensors").is_file()


@pytest.mark.parametrize("flags", [["--frozen", "mxfp8"], ["--load-frozen"]], ids=lambda each: each[0])
def test_run_lets_a_script_merge_into_a_base_of_bytes(tmp_path, flags):
    from peft import PeftModel

    (base := llama()).save_pretrained(tmp_path / "base")
    (tmp_path / "job.py").write_text(MERGING)
    output = command(sys.executable, "-m", "mxshard", "run", *flags, "job.py", cwd=tmp_path, PYTHONPATH=ROOT).ok()
    assert f"leave {flags[0]} out" in output
    for name, param in base.named_parameters():
        if "_proj" in name:
            param.data = oracle.round_trip(param.data, "square", mx.SQUARE, torch.float32)
    decoded = base.model.layers[0].mlp.up_proj.weight.clone()
    expected = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict()
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert merged.keys() == expected.keys() and not torch.equal(merged["model.layers.0.mlp.up_proj.weight"], decoded)
    for name, values in merged.items():
        oracle.assert_same_bits(values, expected[name])


def train_and_resume(has_callback, **settings):
    """Returns the losses."""
    from transformers import Trainer, TrainingArguments

    from mxshard.integrations.transformers import MXShardCallback

    settings |= {"max_steps": 3, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "disable_tqdm": True}
    losses = []
    for checkpoint in (None, "run/checkpoint-2"):
        forget_earlier_accelerators()
        model, callbacks = with_lora(mx.from_pretrained("base")), [MXShardCallback()] * has_callback
        args = TrainingArguments("run", per_device_train_batch_size=2, bf16=True, **settings)
        trainer = Trainer(model, args, train_dataset=dataset(), callbacks=callbacks)
        trainer.train(checkpoint)
        assert len(held_as_bytes(model)) == 14
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
        dist.barrier()
    assert losses[0] == losses[1]
    return losses[0]


def check_trl():
    import test_trl as trl

    trl.save_a_checkpoint()
    for kind, key in {"DPO": "rewards/chosen", "GRPO": "kl", "SFT": None}.items():
        model = mx.from_pretrained("start", "nvfp4")
        trainer, callback = trl.trainer_of(kind, model, lora=True)
        trainer.train()
        assert len(held_as_bytes(model)) == len(callback.handle.report().frozen) == 14
        if key:
            trl.assert_starts_at_its_reference(trainer, key)
    model = mx.from_pretrained("start", "nvfp4")
    with pytest.raises(ValueError, match="leave ref_model out"):
        trl.trainer_of("DPO", with_lora(model), reference=trl.pretrained())[0].train()


def train_in_each_way(folder):
    act_as_launched(folder)
    set_up_accelerate()
    sys.path.append(str(ROOT / "tests/integrations"))
    sharded = {"fsdp": True, "fsdp_config": {"version": 2}}
    replicated = train_and_resume(True)
    for has_callback in (False, True):
        assert train_and_resume(has_callback, **sharded) == pytest.approx(replicated, rel=0.01)
    if importlib.util.find_spec("trl"):
        check_trl()


@pytest.mark.slow
def test_trainers_keep_the_bytes_under_ddp_and_fsdp2(tmp_path):
    write_checkpoint(llama().bfloat16(), tmp_path / "base", "block")
    run_ranks(2, train_in_each_way, tmp_path)
