"""The callbacks and `mxshard run`, on a model that is not sharded."""

import importlib.util
import sys
import types

import oracle
import pytest
import torch
import torch.distributed as dist
from frameworks import act_as_launched, assert_same_weights, dataset, llama, make_trainers_use_the_cpu
from ranks import BACKENDS, rank_device, run_ranks

import mxshard as mx


def set_up(folder):
    act_as_launched(folder)
    if rank_device().type == "cpu":
        make_trainers_use_the_cpu()


def cast_of(weight):
    return oracle.round_trip(weight.detach(), "square", mx.SQUARE, weight.dtype).to(weight.device)


def trainer_of(model, *callbacks, **settings):
    from transformers import Trainer, TrainingArguments

    settings |= {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "disable_tqdm": True}
    args = TrainingArguments("run", save_steps=2, logging_steps=1, **settings)
    return Trainer(model, args, train_dataset=dataset(), eval_dataset=dataset()[:4], callbacks=[*callbacks])


def trains_with_trainer(folder):
    set_up(folder)
    from transformers import LlamaForCausalLM

    from mxshard.integrations.transformers import MXShardCallback

    twin = llama()
    for param in twin.model.layers.parameters():
        param.data = cast_of(param) if param.dim() > 1 else param.data
    trainer = trainer_of(llama(), MXShardCallback())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer_of(twin).evaluate()["eval_loss"], abs=2e-6)
    trainer = trainer_of(model := llama(), callback := MXShardCallback(), gradient_checkpointing=True)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert callback.handle.policy.compute == "auto" and "mxshard/error_mean" in trainer.state.log_history[-2]
    trainer.save_model("saved")
    dist.barrier()
    assert_same_weights(LlamaForCausalLM.from_pretrained("saved").state_dict(), model.state_dict())
    trainer_of(resumed := llama(1), MXShardCallback(), gradient_checkpointing=True).train("run/checkpoint-2")
    assert_same_weights(resumed.state_dict(), model.state_dict())

    (late := trainer_of(llama())).add_callback(MXShardCallback())
    with pytest.raises(ValueError, match="this evaluation is not cast"):
        late.evaluate()
    if importlib.util.find_spec("trl"):
        starts_at_its_reference()
        sends_the_policy_to_vllm()


def starts_at_its_reference():
    import test_trl as trl_tests

    trl_tests.save_a_checkpoint()
    for lora, frozen in (trl_tests.FULL, trl_tests.LORA_ON_BYTES):
        plain = {"fsdp": None, "fsdp_config": None}
        trainer, _ = trl_tests.trainer_of("DPO", trl_tests.pretrained(), {"frozen": frozen}, lora=lora, **plain)
        trainer.train()
        trl_tests.assert_starts_at_its_reference(trainer, "rewards/chosen")


def sends_the_policy_to_vllm():
    """TRL's own code reads the weights, for an engine that is not there."""
    import contextlib

    import peft
    from trl.generation.vllm_generation import VLLMGeneration

    from mxshard.integrations.transformers import MXShardCallback

    name, config = "model.layers.0.mlp.up_proj", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    for model in (llama(), peft.get_peft_model(llama(), config)):
        trainer = trainer_of(model, MXShardCallback())
        trainer.vllm_generation = generation = object.__new__(VLLMGeneration)
        generation.model = model
        generation._dist = types.SimpleNamespace(is_fsdp=False, gather_params=contextlib.nullcontext)
        trainer.evaluate()
        sent, layer = (
            dict(generation._iter_named_params()),
            model.get_submodule("model." * (model.__class__ is not type(llama())) + name),
        )
        update = layer.get_delta_weight("default") if hasattr(layer, "lora_A") else 0
        torch.testing.assert_close(sent[f"{name}.weight"], cast_of(layer.weight) + update, rtol=0, atol=1e-7)
        assert torch.equal(sent["lm_head.weight"], model.lm_head.weight)


@pytest.mark.parametrize("backend", BACKENDS)
def test_trainer_and_trl_under_ddp(backend, tmp_path):
    run_ranks(2, trains_with_trainer, tmp_path, backend=backend)


SCRIPT = """
import sys

import lightning
import torch
import transformers

sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
rows = [{"input_ids": row, "labels": row} for row in torch.arange(32).view(8, 4)]


class Module(lightning.LightningModule):
    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    print("arguments", sys.argv[1:])
    module = Module()
    module.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True).fit(module, torch.utils.data.DataLoader(rows))
    args = transformers.TrainingArguments("run", max_steps=1, use_cpu=True, save_strategy="no")
    transformers.Trainer(transformers.LlamaForCausalLM(module.model.config), args, train_dataset=rows).train()
"""


@pytest.mark.parametrize("command", [["job.py"], pytest.param(["-m", "job"], marks=pytest.mark.slow)])
def test_run_puts_the_callback_on_every_trainer(tmp_path, command):
    (tmp_path / "job.py").write_text(SCRIPT)
    options = "--recipe", "nvfp4", "--exclude", "*.o_proj"
    output = run(tmp_path, *options, *command, "--recipe", "mine")
    assert output.count("Cast to NVFP4: 6") == 2 and "arguments ['--recipe', 'mine']" in output
    assert "no model was cast" not in output


def run(folder, *arguments):
    import os
    import subprocess

    from programs import ROOT

    command, environment = [sys.executable, "-m", "mxshard", "run", *arguments], os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_run_says_if_no_model_was_cast(tmp_path):
    (tmp_path / "job.py").write_text("raise SystemExit")
    assert "no model was cast" in run(tmp_path, "job.py")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "name a script"),
        (["absent.py"], "not a file"),
        (["--recipe", "nvfp4", "--compute", "fp8", __file__], "decoded"),
    ],
)
def test_run_refuses_bad_arguments(arguments, message, capsys):
    from mxshard.cli.commands import main

    with pytest.raises(SystemExit):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
