"""transformers' Trainer, PEFT and Accelerate. Importing them is slow, so each test makes several checks."""

import gc
import weakref

import pytest
import torch.distributed as dist
from frameworks import (
    Witness,
    act_as_launched,
    assert_same_weights,
    dataset,
    forget_earlier_accelerators,
    llama,
    masters_of,
    reports_printed,
    run_example,
    set_up_accelerate,
)
from ranks import BACKENDS, run_ranks

import mxshard as mx


def trainer_of(model, callback, folder="run", model_init=None, **settings):
    from transformers import Trainer, TrainingArguments

    forget_earlier_accelerators()
    defaults = {"fsdp": True, "fsdp_config": {"version": 2}, "bf16": True, "max_steps": 2, "learning_rate": 1e-2}
    defaults |= {"per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(folder, **defaults | settings)
    data = {"train_dataset": dataset(), "eval_dataset": dataset()}
    return Trainer(model, args, **data, model_init=model_init, callbacks=[callback])


def check_the_example_and_a_second_train():
    witness = Witness(model := llama())
    with reports_printed(1):
        example = run_example("Trainer", model=model, dataset=dataset())
        witness.assert_saw(cast=True, trained=True)
        trainer, handle = example["trainer"], example["callback"].handle
        assert len(handle.report().cast) == 14
        trainer.evaluate(dataset())
        witness.assert_saw(cast=True, trained=True)
        trainer.train()
        witness.assert_saw(cast=True, trained=True)
        assert example["callback"].handle is handle
    handle.remove()
    trainer.predict(dataset())
    witness.assert_saw(cast=False, trained=True)
    with reports_printed(1):
        trainer.train()
    witness.assert_saw(cast=True, trained=True)


def check_saving_and_resuming(callback_type):
    from transformers import LlamaForCausalLM

    recipe = mx.Recipe(("colwise",))
    settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "eval_on_start": True}
    settings |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    results = []
    for seed, checkpoint in [(0, None), (1, "whole/checkpoint-2")]:
        witness = Witness(model := llama(seed), recipe)
        callback = callback_type(recipe=recipe, exclude=["*.1.mlp.down_proj"])
        trainer = trainer_of(model, callback, "resumed" if checkpoint else "whole", **settings)
        trainer.train(resume_from_checkpoint=checkpoint)
        witness.assert_saw(cast=True, trained=True, uncast_layers=[model.model.layers[1].mlp.down_proj])
        results.append(masters_of(model))
        dist.barrier()
    assert_same_weights(*results)
    trainer.evaluate()
    trainer.save_model("saved")
    dist.barrier()
    assert_same_weights(LlamaForCausalLM.from_pretrained("saved").state_dict(), results[0])


def check_resuming_8_bit_state(callback_type):
    for kind in "SHARDED_STATE_DICT", "FULL_STATE_DICT":
        results = []
        settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        for seed, checkpoint in [(0, None), (1, f"{kind}/checkpoint-2")]:
            settings["fsdp_config"] = {"version": 2, "state_dict_type": kind}
            trainer = trainer_of(model := llama(seed), callback_type(optimizer_state="8bit"), kind, **settings)
            trainer.train(resume_from_checkpoint=checkpoint)
            assert all(state["step"] == 3 and "moments_low" in state for state in trainer.optimizer.state.values())
            results.append(masters_of(model))
            dist.barrier()
        assert_same_weights(*results)
    with pytest.raises(ValueError, match='resume with optimizer_state="8bit"'):
        trainer_of(llama(), callback_type(), kind, **settings).train(resume_from_checkpoint=checkpoint)
    with pytest.raises(ValueError, match=r"the optimizer is .*SGD"):
        trainer_of(llama(), callback_type(optimizer_state="8bit"), optim="sgd").train()
    trainer = trainer_of(llama(), callback_type())
    trainer.add_callback(callback_type(optimizer_state="8bit"))
    with pytest.raises(ValueError, match="optimizer_state came too late"):
        trainer.train()


def check_refusals(callback_type):
    with pytest.raises(ValueError, match='optimizer_state must be "8bit" or "fp32"'):
        callback_type(optimizer_state=8)
    with pytest.raises(TypeError, match="has no option 'excludes'; use recipe, select, exclude"):
        callback_type(excludes=["x"])
    callback = callback_type(exclude=["no_such_layer"] * dist.get_rank())
    with pytest.raises(ValueError, match="on rank 1: exclude has 'no_such_layer'"):
        trainer_of(llama(), callback).train()
    assert callback.handle is None


def check_logging(callback_type):
    from transformers import TrainerCallback

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            received.append(logs | {"step": state.global_step})

        def on_step_end(self, args, state, control, **others):
            if state.global_step == 1 and not dist.get_rank():
                trainer.log({"loss": 0.0})  # on one rank alone

    for settings, steps in [({"logging_steps": 2}, [2, 4]), ({"logging_strategy": "epoch"}, [4])]:
        received, trainer = [], trainer_of(llama(), Logger(), max_steps=4, **settings)
        trainer.add_callback(callback_type())  # after the logger, as it is after TensorBoard's
        trainer.train()
        assert received == trainer.state.log_history
        assert [entry["step"] for entry in received] == [1] * (not dist.get_rank()) + steps + [4]
        entries = [entry for entry in received if "mxshard/error_mean" in entry]
        assert [entry["step"] for entry in entries] == steps
        assert all("grad_norm" in entry and 0.02 < entry["mxshard/error_mean"] < 0.03 for entry in entries)
        assert all(0.9 < entry["mxshard/movement_mean"] < 1.1 for entry in entries[1:])


def check_that_no_model_is_kept_alive(callback_type):
    def model_init():
        if callback.handle is not None:  # Trainer itself holds the last model until it has prepared the next
            for name in ("model", "model_wrapped", "optimizer", "lr_scheduler"):
                setattr(trainer, name, None)
                setattr(trainer.callback_handler, name, None)
            trainer.accelerator.free_memory()
            gc.collect()
            alive.append([each() is not None for each in trained])
        return llama()

    callback, alive = callback_type(), []
    trainer = trainer_of(None, callback, model_init=model_init, max_steps=1, logging_steps=1)
    trainer.train()
    trained = [weakref.ref(each) for each in (trainer.model, trainer.model.model.layers[0].mlp.up_proj.weight)]
    trainer.train()
    assert alive == [[False, False]] and len(callback.handle.report().cast) == 14


def check_lora():
    from peft import PeftModel

    forget_earlier_accelerators()
    witness = Witness(model := llama().bfloat16())
    example = run_example("LoRA", model=model, dataset=dataset())
    witness.assert_saw(cast=True, trained=False)
    report = example["callback"].handle.report()
    assert len(report.frozen) == len(report.cast) == 14 and all("base_layer" in name for name in report.cast)
    dist.barrier()
    loaded = PeftModel.from_pretrained(llama().bfloat16(), "adapter", torch_device="cpu")
    adapters = {name: param for name, param in loaded.named_parameters() if "lora_" in name}
    assert len(adapters) == 28 and all(param.any() for param in adapters.values())
    assert_same_weights(adapters, adapters_of(example["model"]))


def adapters_of(model):
    return {name: master for name, master in masters_of(model).items() if "lora_" in name}


def check_resuming_lora(callback_type):
    """A base that is held as bytes trains as one with masters does, through a checkpoint and a second `train()`."""
    from peft import LoraConfig, get_peft_model

    results = []
    for frozen, checkpoint in [("masters", None), ("mxfp8", None), ("mxfp8", "mxfp8/checkpoint-2")]:
        if checkpoint is None:
            witness = Witness(base := llama().bfloat16())
            model = witness.root = get_peft_model(base, LoraConfig(target_modules="all-linear"))
            settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps"}
            trainer = trainer_of(model, callback_type(frozen=frozen), frozen, eval_steps=2, **settings)
        trainer.train(resume_from_checkpoint=checkpoint)
        witness.assert_saw(cast=True, trained=False)
        results.append(adapters_of(model))
        dist.barrier()
    assert_same_weights(results[1], results[0])
    assert_same_weights(results[2], results[0])


def check_evaluating_first(callback_type):
    from accelerate.utils import compare_versions

    if compare_versions("accelerate", "<", "1.16"):  # it refuses to shard a model without its optimizer
        return
    witness = Witness(model := llama())
    trainer = trainer_of(model, callback_type())
    trainer.evaluate()
    witness.assert_saw(cast=True, trained=False)
    trainer.train()
    witness.assert_saw(cast=True, trained=True)


def check_accelerate():
    forget_earlier_accelerators()
    witness = Witness(model := llama())
    run_example("Accelerate", model=model, dataset=dataset())
    witness.assert_saw(cast=True, trained=True)


def train_in_every_way(folder, longer_checks=False):
    act_as_launched(folder)
    set_up_accelerate()
    from mxshard.integrations.transformers import MXShardCallback

    check_the_example_and_a_second_train()
    check_lora()
    check_saving_and_resuming(MXShardCallback)
    check_resuming_8_bit_state(MXShardCallback)
    check_refusals(MXShardCallback)
    check_logging(MXShardCallback)
    check_that_no_model_is_kept_alive(MXShardCallback)
    check_accelerate()
    if longer_checks:
        check_resuming_lora(MXShardCallback)
        check_evaluating_first(MXShardCallback)


@pytest.mark.parametrize("backend", BACKENDS)
def test_trainer_lora_and_accelerate(backend, tmp_path, pytestconfig):
    run_ranks(2, train_in_every_way, tmp_path, pytestconfig.getoption("slow"), backend=backend)
