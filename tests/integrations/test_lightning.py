"""Lightning's Trainer and Fabric. Importing them is slow, so one test makes all the checks."""

import pytest
import torch
import torch.distributed as dist
from frameworks import (
    Witness,
    act_as_launched,
    assert_same_weights,
    dataset,
    llama,
    masters_of,
    reports_printed,
    run_example,
    set_up_lightning,
)
from ranks import BACKENDS, run_ranks

import mxshard as mx


def loader():
    return torch.utils.data.DataLoader(dataset(), batch_size=4)


def trainer_of(callback, saves_shards=True, **settings):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    strategy = ModelParallelStrategy(
        data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=saves_shards
    )
    return lightning.Trainer(**{"strategy": strategy, "callbacks": [callback], "max_epochs": 1} | settings)


def check_the_example_and_a_second_fit(callback_type):
    witness = Witness(model := llama())
    with reports_printed(1):
        example = run_example("Lightning", model=model, dataset=dataset())
        witness.assert_saw(cast=True, trained=True)
        trainer, handle = example["trainer"], example["callback"].handle
        assert len(handle.report().cast) == 14
        module, trainer.fit_loop.epoch_loop.max_steps = trainer.lightning_module, 4
        trainer.fit(module, loader())
        witness.assert_saw(cast=True, trained=True)
        trainer_of(another := callback_type()).fit(module, loader())
        witness.assert_saw(cast=True, trained=True)
        assert example["callback"].handle is handle and another.handle is handle
    with pytest.raises(ValueError, match=r"exclude is .* already on for this model .* call remove\(\)"):
        trainer_of(callback_type(exclude=["*.down_proj"])).fit(module, loader())
    return type(module)


def check_every_stage_and_resuming(callback_type, module_type):
    def step(self, batch):
        return self.training_step(batch)

    module_type.validation_step = module_type.test_step = module_type.predict_step = step
    recipe = mx.Recipe(("colwise",))
    for stage in ("test", "predict", "validate"):
        witness = Witness(model := llama(), recipe)
        # FSDP2 itself cannot train after a first pass in inference mode.
        trainer = trainer_of(callback_type(recipe=recipe), inference_mode=stage != "validate")
        module = module_type(model)
        getattr(trainer, stage)(module, loader())
        witness.assert_saw(cast=True, trained=False)
    trainer.fit(module, loader(), loader())
    trainer.save_checkpoint("checkpoint")
    witness.assert_saw(cast=True, trained=True)
    trainer_of(callback_type(recipe=recipe)).validate(module, loader())
    witness.assert_saw(cast=True, trained=True)

    results = []
    for fresh_module in (None, module_type(llama(seed=1))):
        if fresh_module is not None:
            witness, module = Witness(fresh_module.model, recipe), fresh_module
        trainer_of(callback_type(recipe=recipe), max_epochs=2).fit(module, loader(), loader(), ckpt_path="checkpoint")
        witness.assert_saw(cast=True, trained=True)
        results.append(masters_of(module))
    assert_same_weights(*results)


def check_resuming_8_bit_state(callback_type, module_type):
    results = []
    for seed, epochs, checkpoint in [(0, 2, None), (0, 1, None), (1, 2, "8bit")]:
        trainer = trainer_of(callback_type(optimizer_state="8bit"), saves_shards=False, max_epochs=epochs)
        trainer.fit(module := module_type(llama(seed)), loader(), ckpt_path=checkpoint)
        assert all("moments_low" in state for state in trainer.optimizers[0].state.values())
        if epochs == 1:
            trainer.save_checkpoint("8bit")
        results.append(masters_of(module))
    assert_same_weights(results[2], results[0])
    with pytest.raises(ValueError, match='resume with optimizer_state="8bit"'):
        trainer_of(callback_type(), max_epochs=2).fit(module_type(llama()), loader(), ckpt_path="8bit")


def check_logging(callback_type, module_type):
    from lightning.pytorch.loggers.logger import DummyLogger

    class Logger(DummyLogger):
        def log_metrics(self, metrics, step):
            received.append((step, metrics))

    class Logging(module_type):
        def training_step(self, batch):
            self.log("loss", loss := super().training_step(batch), logger=bool(self.trainer.loggers))
            return loss

    received, settings = [], {"max_epochs": 4, "accumulate_grad_batches": 2, "log_every_n_steps": 2}
    trainer_of(callback_type(), logger=not dist.get_rank() and Logger(), **settings).fit(Logging(llama()), loader())
    ours = {step: metrics for step, metrics in received if "mxshard/error_mean" in metrics}
    assert list(ours) == [step for step, metrics in received if "loss" in metrics] == [1, 3] * (not dist.get_rank())
    assert len(received) == 2 * len(ours) and all(0.02 < each["mxshard/error_mean"] < 0.03 for each in ours.values())


def check_ddp(callback_type, module_type):
    module, callback = module_type(llama()), callback_type()
    module.configure_model = lambda: None
    trainer_of(callback, strategy="ddp").fit(module, loader())
    layer, x = module.model.model.layers[0].mlp.up_proj, torch.eye(80)
    assert torch.equal(layer(x).T, mx.quantize(layer.weight.detach(), mx.SQUARE).dequantize())
    assert not torch.equal(layer.weight, llama().model.layers[0].mlp.up_proj.weight)


def check_fabric():
    witness = Witness(model := llama())
    run_example("Fabric", model=model, dataset=dataset())
    witness.assert_saw(cast=True, trained=True)


def train_in_every_way(folder):
    act_as_launched(folder)
    set_up_lightning()
    from mxshard.integrations.lightning import MXShardCallback

    if dist.get_backend() == "gloo":  # Lightning evaluates in inference mode, except on gloo
        from lightning.pytorch.loops import utilities

        utilities._distributed_is_initialized = lambda: False
    module_type = check_the_example_and_a_second_fit(MXShardCallback)
    check_resuming_8_bit_state(MXShardCallback, module_type)
    check_every_stage_and_resuming(MXShardCallback, module_type)
    check_logging(MXShardCallback, module_type)
    check_ddp(MXShardCallback, module_type)
    act_as_launched(folder)  # a Trainer deletes WORLD_SIZE when it ends
    check_fabric()


@pytest.mark.parametrize("backend", BACKENDS)
def test_trainer_and_fabric(backend, tmp_path):
    run_ranks(2, train_in_every_way, tmp_path, backend=backend)
