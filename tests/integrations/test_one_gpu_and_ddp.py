"""The callbacks and `mxshard run`, on a model that is not sharded.

The frameworks are slow to import, so only the ranks import them, and one test makes several checks.
"""

import contextlib
import importlib.metadata
import importlib.util
import sys
import types

import oracle
import pytest
import test_trl as trl_tests
import torch
import torch.distributed as dist
from frameworks import act_as_launched, assert_same_weights, dataset, llama, make_trainers_use_the_cpu
from programs import ROOT, command
from ranks import BACKENDS, rank_device, run_ranks

import mxshard as mx
from mxshard.cli.commands import main
from mxshard.integrations.callback import Callback


def set_up(folder):
    act_as_launched(folder)
    if rank_device().type == "cpu":
        make_trainers_use_the_cpu()


def cast_of(weight):
    return oracle.round_trip(weight.detach(), "square", mx.SQUARE, weight.dtype).to(weight.device)


def new_callback():
    from mxshard.integrations.transformers import MXShardCallback

    return MXShardCallback()


def trainer_of(model, *callbacks, **settings):
    from transformers import Trainer, TrainingArguments

    settings |= {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "disable_tqdm": True}
    args = TrainingArguments("run", save_steps=2, logging_steps=1, **settings)
    return Trainer(model, args, train_dataset=dataset(), eval_dataset=dataset()[:4], callbacks=[*callbacks])


def check_an_evaluation_before_training():
    twin = llama()
    for param in twin.model.layers.parameters():
        if param.dim() > 1:
            param.data = cast_of(param)
    loss = trainer_of(llama(), new_callback()).evaluate()["eval_loss"]
    assert loss == pytest.approx(trainer_of(twin).evaluate()["eval_loss"], abs=2e-6)

    trainer = trainer_of(llama())
    trainer.add_callback(new_callback())
    with pytest.raises(ValueError, match="this evaluation is not cast"):
        trainer.evaluate()


def check_training_saving_and_resuming():
    model = llama()
    callback = new_callback()
    trainer = trainer_of(model, callback, gradient_checkpointing=True)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert callback.handle.policy.compute == "auto"
    assert "mxshard/error_mean" in trainer.state.log_history[-2]

    trainer.save_model("saved")
    dist.barrier()
    assert_same_weights(type(model).from_pretrained("saved").state_dict(), model.state_dict())

    resumed = llama(seed=1)
    trainer_of(resumed, new_callback(), gradient_checkpointing=True).train("run/checkpoint-2")
    assert_same_weights(resumed.state_dict(), model.state_dict())


def check_that_a_policy_starts_at_its_reference():
    trl_tests.save_a_checkpoint()
    unsharded = {"fsdp": None, "fsdp_config": None}
    for lora, frozen in (trl_tests.FULL, trl_tests.LORA_ON_BYTES):
        trainer, _ = trl_tests.trainer_of("DPO", trl_tests.pretrained(), {"frozen": frozen}, lora=lora, **unsharded)
        trainer.train()
        trl_tests.assert_starts_at_its_reference(trainer, "rewards/chosen")


def check_that_vllm_is_sent_the_policy(*, has_adapters):
    """TRL's own code reads the weights, for an engine that is not there."""
    from peft import LoraConfig, get_peft_model
    from trl.generation.vllm_generation import VLLMGeneration

    base = llama()
    config = LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    model = get_peft_model(base, config) if has_adapters else base
    generation = object.__new__(VLLMGeneration)
    generation.model = model
    generation._dist = types.SimpleNamespace(is_fsdp=False, gather_params=contextlib.nullcontext)
    trainer = trainer_of(model, new_callback())
    trainer.vllm_generation = generation
    trainer.evaluate()

    sent = dict(generation._iter_named_params())
    name = "model.layers.0.mlp.up_proj"
    layer = base.get_submodule(name)
    update = layer.get_delta_weight("default") if has_adapters else 0
    torch.testing.assert_close(sent[f"{name}.weight"], cast_of(layer.weight) + update, rtol=0, atol=1e-7)
    assert torch.equal(sent["lm_head.weight"], model.lm_head.weight)


def trains_with_trainer(folder):
    set_up(folder)
    check_an_evaluation_before_training()
    check_training_saving_and_resuming()
    if importlib.util.find_spec("trl"):
        check_that_a_policy_starts_at_its_reference()
        check_that_vllm_is_sent_the_policy(has_adapters=False)
        check_that_vllm_is_sent_the_policy(has_adapters=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_trainer_and_trl_under_ddp(backend, tmp_path):
    if backend == "gloo" and importlib.metadata.version("transformers").startswith("5.17."):
        pytest.skip("this release of transformers cannot resume on several CPU ranks")
    run_ranks(2, trains_with_trainer, tmp_path, backend=backend)


SCRIPT = """
import sys

import lightning
import pytorch_lightning
import torch
import transformers

sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
rows = [{"input_ids": row, "labels": row} for row in torch.arange(32).view(8, 4)]


class Steps:
    def training_step(self, batch):
        print("steps with", type(self.trainer.optimizers[0]).__module__)
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    print("arguments", sys.argv[1:])
    for package in lightning, pytorch_lightning:
        module = type("Module", (Steps, package.LightningModule), {})()
        module.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        trainer = package.Trainer(max_steps=1, accelerator="cpu", barebones=True)
        trainer.fit(module, torch.utils.data.DataLoader(rows))
        assert all(isinstance(callback, package.Callback) for callback in trainer.callbacks)
    args = transformers.TrainingArguments("run", max_steps=1, use_cpu=True, save_strategy="no")
    trainer = transformers.Trainer(transformers.LlamaForCausalLM(module.model.config), args, train_dataset=rows)
    trainer.train()
    print("steps with", type(trainer.optimizer.optimizer).__module__)
"""


def output_of_run(folder, *arguments):
    result = command(sys.executable, "-m", "mxshard", "run", *arguments, cwd=folder, PYTHONPATH=ROOT)
    return result.ok() + result.err


@pytest.mark.parametrize("job", [["job.py"], pytest.param(["-m", "job"], marks=pytest.mark.slow)])
def test_run_puts_the_callback_on_every_trainer(tmp_path, job):
    (tmp_path / "job.py").write_text(SCRIPT)
    options = "--recipe", "nvfp4", "--exclude", "*.o_proj", "--optimizer-state", "8bit"
    output = output_of_run(tmp_path, *options, *job, "--recipe", "mine")
    assert output.count("Cast to NVFP4: 6") == output.count("steps with mxshard") == 3
    assert "arguments ['--recipe', 'mine']" in output
    assert "no model was cast" not in output


def test_run_says_if_no_model_was_cast(tmp_path):
    step = "import sys, torch; torch.optim.SGD([torch.ones(1)]).step(); print('stepped', file=sys.stderr); sys.exit()"
    (tmp_path / "job.py").write_text(step)
    before, _, after = output_of_run(tmp_path, "job.py").partition("stepped")
    assert "no model was cast" in before and "no model was cast" not in after


def test_a_callback_serves_a_model_again_with_a_bare_glob():
    model, callback = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)), Callback(exclude="0")
    for _ in range(2):
        callback._enable(model)
    assert list(callback.handle.report().cast) == ["1.weight"]


def test_run_refuses_flags_that_the_scripts_own_callback_would_ignore():
    own = [object(), Callback(exclude="a", frozen="mxfp8")]
    assert Callback().is_needed_beside(own[:1]) and not Callback(exclude=["a"]).is_needed_beside(own)
    for flags in ({"exclude": ["b"]}, {"recipe": mx.NVFP4}, {"optimizer_state": "8bit"}):
        with pytest.raises(ValueError, match="has its own MXShardCallback"):
            Callback(**flags).is_needed_beside(own)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "name a script"),
        (["absent.py"], "not a file"),
        (["-m", "absent.job"], "there is no module"),
        (["--recipe", "nvfp4", "--compute", "fp8", __file__], "decoded"),
    ],
)
def test_run_refuses_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
