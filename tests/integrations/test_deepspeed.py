"""DeepSpeed's ZeRO stages 1 and 2, on CPU ranks. They are skipped unless it is installed:

.venv/bin/pip install deepspeed
bash launch/test.sh --slow tests/integrations
"""

import copy
import importlib.util
import os

import decoders
import four_bit_models
import oracle
import pytest
import torch
import torch.distributed as dist
from exported import assert_same_entries, expected_entries
from frameworks import act_as_launched, assert_same_weights, dataset, llama, make_trainers_use_the_cpu, run_example
from probes import SEEN, Model, assert_passes_saw, tokens
from ranks import run_ranks
from traffic import Traffic

import mxshard as mx
from mxshard.compute import choice
from mxshard.compute.decoders import binding
from mxshard.plain import handle as plain_handle

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

SET_UPS = [
    ({"zero_optimization": {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}}, mx.SQUARE),
    ({"zero_optimization": {"stage": 1}, "gradient_clipping": 0.5}, mx.Recipe(("colwise",))),
    ({"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}, mx.Recipe(("rowwise",))),
]


def set_up(folder):
    act_as_launched(folder)
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")  # DeepSpeed would compile its router
    backend = importlib.import_module("deepspeed.comm.torch")  # as an attribute, that name is torch itself
    backend.build_shm_op = lambda: None  # an optional all-reduce, which needs a compiler


def engine_of(settings, model=None, lr=1e-2):
    import deepspeed

    model = model or Model()
    # Under round-robin order, DeepSpeed's own account of the masters is right only if some parameter is padded.
    model.odd_matrix, model.odd_vector = torch.nn.Parameter(torch.ones(3, 3)), torch.nn.Parameter(torch.ones(3))
    groups = [{"params": [param for param in model.parameters() if (param.dim() > 1) == big]} for big in (True, False)]
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=lr), config=config | settings)[0]


def masters_of(engine):
    """By DeepSpeed's own account of where they lie."""
    from deepspeed.utils import safe_get_full_fp32_param

    trained = [(name, param) for name, param in engine.module.named_parameters() if param.requires_grad]
    return {name: safe_get_full_fp32_param(param) for name, param in trained}


def assert_model_holds(engine, masters, cast=(), recipe=mx.SQUARE):
    expected = {name: master.bfloat16() for name, master in masters.items()}
    expected |= {name: oracle.round_trip(masters[name], recipe.planes[0], recipe, torch.bfloat16) for name in cast}
    assert_same_weights({name: engine.module.get_parameter(name) for name in masters}, expected)


def step(engine, handle, recipe=mx.SQUARE):
    """Returns the collectives of the optimizer's step."""
    SEEN.clear()
    before = masters_of(engine)
    engine.backward(engine(tokens(10 * engine.global_steps + dist.get_rank())))
    with Traffic() as traffic:
        engine.step()
    assert_passes_saw(before, recipe, torch.bfloat16)
    after = masters_of(engine)
    assert not any(torch.equal(before[name], after[name]) for name in handle.report().cast)
    assert_model_holds(engine, after, handle.report().cast, recipe)
    return traffic


def check_training_and_resuming(settings, recipe, folder):
    from mxshard.integrations.deepspeed import enable

    handle = enable(engine := engine_of(settings), recipe=recipe)
    (matrices,) = engine.basic_optimizer.param_groups[0]["params"]
    assert matrices.numel() < 1.1 * sum(param.numel() for param in engine.parameters()) / dist.get_world_size()
    report, traffic = handle.report(), step(engine, handle, recipe)
    assert len(report.cast) == 7 and report.mxfp8_bytes < 0.6 * report.bf16_bytes and not report.notes
    assert traffic.of("allgather") == [("allgather", torch.uint8, report.mxfp8_bytes)]
    uncast = sum(engine.module.get_parameter(name).nbytes for name in report.skipped)
    assert sum(call.nbytes for call in traffic.of("broadcast_.default")) == uncast

    saved = masters_of(engine)
    engine.save_checkpoint(folder)
    engine.save_16bit_model(folder)
    step(engine, handle, recipe)
    dist.barrier()
    rounded = {name: master.bfloat16() for name, master in saved.items()}
    assert_same_weights({name: torch.load(f"{folder}/pytorch_model.bin")[name] for name in saved}, rounded)

    other_handle = enable(other := engine_of(settings), recipe=recipe)
    other.load_checkpoint(folder)
    assert_same_weights(masters_of(other), saved)
    step(other, other_handle, recipe)
    assert_same_weights(masters_of(other), masters_of(engine))

    other.load_checkpoint(folder, load_module_only=True)
    assert_same_weights(masters_of(other), {name: each.float() for name, each in rounded.items()})
    step(other, other_handle, recipe)


def check_the_handle():
    from mxshard.integrations.deepspeed import enable

    model = Model()
    model.first.weight.requires_grad_(False)
    frozen, engine = model.first.weight.bfloat16(), engine_of({}, model)
    with pytest.warns(UserWarning, match="parameter group of their own"):
        handle = enable(engine, exclude=["blocks.[01]"], compute="decoded", gradients="exact")
    cast, masters = handle.report().cast, masters_of(engine)
    assert list(cast) == ["blocks.2.up.weight", "blocks.2.down.weight"] and "never gathered" in str(handle)
    with pytest.warns(UserWarning, match="2 stored decoded"):
        entries, expected = dict(mx.export_weights(engine)), expected_entries(masters, (), cast)
    assert_same_entries({name: entries[name] for name in expected}, expected)
    with pytest.raises(RuntimeError, match="rebuild the FP32 masters from decoded"):
        engine.optimizer.refresh_fp32_params()
    with pytest.raises(RuntimeError, match=r"offload_states .* handle\.remove\(\)"):
        engine.offload_states()
    with pytest.raises(ValueError, match="already on"):
        enable(engine)
    with pytest.raises(KeyError), handle.uncast_weights():
        assert_model_holds(engine, masters)
        raise KeyError
    assert_model_holds(engine, masters, cast)
    with handle.uncast_weights():
        model.blocks[2].up.weight.data.mul_(2)
        engine.optimizer.refresh_fp32_params()
    masters["blocks.2.up.weight"] *= 2
    assert_same_weights(masters_of(engine), masters)
    assert_model_holds(engine, masters, cast)

    handle.remove()
    assert_model_holds(engine, masters)
    engine.backward(engine(tokens(0)))
    engine.step()
    assert_model_holds(engine, masters_of(engine))
    handle = enable(engine)
    assert_model_holds(engine, masters_of(engine), handle.report().cast)
    assert torch.equal(model.first.weight, frozen)
    (partition,) = engine.basic_optimizer.param_groups[0]["params"]
    partition.data = partition.data.clone()
    with pytest.raises(RuntimeError, match="masters have moved"):
        engine.optimizer.update_lp_params()


def check_refusals():
    from mxshard.integrations.deepspeed import enable

    engine = engine_of({})
    for options, error, message in [
        ({"compute": "fp8"}, ValueError, 'compute="fp8" does not apply: .* flat BF16 buffers'),
        ({"gradients": "mxfp8"}, ValueError, "gradients='mxfp8' does not apply: .* reduces the gradients itself"),
        ({"frozen": "mxfp8"}, ValueError, "frozen='mxfp8' does not apply: .* never gathers them"),
        ({"ranks_per_node": 2}, ValueError, "ranks_per_node=2 does not apply"),
        ({"excludes": []}, TypeError, "no option 'excludes'"),
        ({"recipe": mx.Recipe(("rowwise", "colwise"))}, ValueError, "use one plane"),
        ({"exclude": ["nothing"] * dist.get_rank()}, ValueError, "on rank 1: exclude has 'nothing'"),
        ({"exclude": ["first"] * dist.get_rank()}, ValueError, "ranks disagree on first.weight"),
    ]:
        with pytest.raises(error, match=message):
            enable(engine, **options)
    with pytest.raises(TypeError, match=r"first result of deepspeed\.initialize; got Model"):
        enable(engine.module)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="does not know DeepSpeed"):
        patch.setattr(type(engine.optimizer), "step", lambda self: None)
        enable(engine)
    for owner, name, value, message in [
        (engine, "mp_world_size", 2, "tensor or pipeline parallelism"),
        (engine.checkpoint_engine, "is_decoupled", lambda: True, "decoupled"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=message):
            patch.setattr(owner, name, value)
            enable(engine)
    assert_model_holds(engine, masters_of(engine))

    offload = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    for settings, message in [
        ({"zero_optimization": {"stage": 0}}, "stage is 0, which never gathers"),
        ({"bf16": {"enabled": False}}, "not in BF16"),
        (
            {"bf16": dict.fromkeys(["enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states"], True)},
            "not FP32",
        ),
        ({"zero_optimization": offload, "zero_force_ds_cpu_optimizer": False}, "offload_optimizer"),
        ({"zero_optimization": {"stage": 3}}, "stage is 3, which gathers each weight inside the passes"),
    ]:
        engine = engine_of(settings)
        with pytest.raises(ValueError, match=message):
            enable(engine)


def check_four_bits():
    from mxshard.integrations.deepspeed import enable

    for recipe in (mx.NVFP4, mx.MXFP4):
        handle = enable(engine := engine_of({}, four_bit_models.build()), recipe=recipe)
        before = masters_of(engine)
        engine.backward(engine(four_bit_models.inputs(dist.get_rank(), torch.bfloat16)).square().mean())
        engine.step()
        masters = {name: each for name, each in masters_of(engine).items() if name in handle.report().cast}
        assert len(masters) == 14 and not any(torch.equal(before[name], masters[name]) for name in masters)
        expected = four_bit_models.decoded(masters, recipe, torch.bfloat16)
        assert_same_weights({name: engine.module.get_parameter(name) for name in masters}, expected)


def check_fp8_products(model_type):
    """A plain model with the same weights has the same nodes, so it must agree exactly."""
    from deepspeed.utils import safe_get_full_grad

    from mxshard.integrations import deepspeed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "SHORTEST_SIDE", 1)
        patch.setattr(choice, "fewest_tokens", lambda *_, **__: 1)
        for module in (deepspeed, plain_handle):
            patch.setattr(module, "fp8_gemms_of", lambda _: "fp8")
        engine = engine_of({}, decoders.causal_model(model_type, 1, torch.bfloat16))
        uncast, twin = copy.deepcopy(engine.module), copy.deepcopy(engine.module)
        handle = mx.enable(engine)
        report, ids = handle.report(), decoders.tokens()
        stacks = [name for name, shape in report.cast.items() if len(shape) > 2]
        assert report.fp8 and all("flat BF16 buffers" in report.decoded[name] for name in stacks)
        with handle.uncast_weights():
            assert torch.equal(engine.module(ids).logits, uncast(ids).logits)
        mx.enable(twin, exclude=stacks)
        patch.setattr(binding, "_MOST_READINGS", 2)
        for _ in range(3):  # as for each checkpoint of a long run
            with handle.uncast_weights():
                pass
            assert decoders.fused_nodes(engine.module(ids).logits)
    for _ in range(2):
        for ours, theirs in zip(engine.module.parameters(), twin.parameters(), strict=True):
            theirs.data.copy_(ours.data)
        expected, loss = decoders.results(twin), engine(ids, labels=ids).loss
        assert len(decoders.fused_nodes(loss)) == 2 and torch.equal(loss, expected["loss"])
        engine.backward(loss)
        for name in report.fp8 if dist.get_world_size() == 2 else ():  # a mean of three rounds
            assert torch.equal(safe_get_full_grad(engine.module.get_parameter(name)), expected[name].float())
        engine.step()
        assert_model_holds(engine, masters_of(engine), report.cast)
    with handle.uncast_weights():
        handle.remove()
    assert not decoders.fused_nodes(engine(ids, labels=ids).loss)
    assert_model_holds(engine, masters_of(engine))


def train_in_every_way(folder):
    set_up(folder)
    for index, (settings, recipe) in enumerate(SET_UPS):
        check_training_and_resuming(settings, recipe, f"checkpoint-{index}")
    check_the_handle()
    check_four_bits()
    check_fp8_products("qwen3")
    check_fp8_products("qwen3_moe")
    check_refusals()


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_stages_1_and_2(world, tmp_path):
    run_ranks(world, train_in_every_way, tmp_path, timeout=120)


def train_the_example_and_experts(folder):
    set_up(folder)
    example = run_example("DeepSpeed", model=llama(), dataset=dataset())
    engine, cast = example["engine"], example["handle"].report().cast
    assert engine.global_steps == 2 and len(cast) == 14
    assert_model_holds(engine, masters_of(engine), cast)

    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups

    from mxshard.integrations.deepspeed import enable

    model = torch.nn.Sequential(torch.nn.Linear(48, 48), MoE(48, torch.nn.Linear(48, 48), num_experts=2, ep_size=2))
    optimizer = torch.optim.AdamW(split_groups({"params": list(model.parameters()), "name": "all"}), lr=1e-2)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=example["config"])[0]
    cast, before = enable(engine).report().cast, masters_of(engine)
    engine.backward(engine(torch.randn(4, 8, 48, dtype=torch.bfloat16))[0].square().mean())
    engine.step()
    after = masters_of(engine)
    assert len(cast) == 2 and not any(torch.equal(before[name], after[name]) for name in cast)
    assert_model_holds(engine, after, cast)


@pytest.mark.slow
def test_the_example_and_expert_parallelism(tmp_path):
    run_ranks(2, train_the_example_and_experts, tmp_path)


def weights_changed_by_a_step(engine, names):
    """The share of the elements, among those that are far larger than the rate."""
    before = torch.cat([engine.module.get_parameter(name).detach().flatten() for name in names])
    rows = torch.stack([item["input_ids"] for item in dataset()])
    engine.backward(engine(rows, labels=rows).loss)
    engine.step()
    after = torch.cat([engine.module.get_parameter(name).detach().flatten() for name in names])
    return (before != after)[before.abs() > 1e-3].float().mean()


def check_a_start_from_bf16():
    from mxshard.integrations.deepspeed import enable

    handle = enable(engine := engine_of({}, llama().bfloat16(), lr=1e-8))
    cast, before = handle.report().cast, masters_of(engine)
    assert weights_changed_by_a_step(engine, cast) == 0  # on the ties, one in 32 would change
    assert not any(torch.equal(before[name], masters_of(engine)[name]) for name in cast)
    health = handle.health()
    assert health.weights.keys() == cast.keys() and 0.02 < health.summary()["error_mean"] < 0.03
    with pytest.raises(RuntimeError, match=r"holds decoded values.*uncast_weights"):
        copy.deepcopy(engine.module.state_dict())
    return copy.deepcopy(engine.module).state_dict()  # as for a reference model; the handle stays behind


def check_a_quantized_start(decoded):
    from mxshard.integrations.deepspeed import enable

    (model := llama()).load_state_dict(decoded, strict=False)
    handle = enable(engine := engine_of({}, model, lr=2e-5))
    cast = handle.report().cast
    assert_model_holds(engine, masters_of(engine), cast)
    handle.health()
    assert weights_changed_by_a_step(engine, cast) > 0.005
    assert 0.7 < handle.health().summary()["movement_mean"] < 1.3


def check_trainer():
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState
    from transformers import LlamaForCausalLM, Trainer, TrainingArguments

    from mxshard.integrations.transformers import MXShardCallback

    def initialise_with_deepspeed(state, *args, deepspeed_plugin=None, **kwargs):  # Accelerate does so on GPUs only
        initialise(state, *args, deepspeed_plugin=deepspeed_plugin, **kwargs)
        if deepspeed_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.DEEPSPEED
            state.deepspeed_plugins = deepspeed_plugin
            deepspeed_plugin.select(_from_accelerator_state=True)

    initialise, AcceleratorState.__init__ = AcceleratorState.__init__, initialise_with_deepspeed
    make_trainers_use_the_cpu()
    config = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    settings = {"max_steps": 2, "save_steps": 2, "logging_steps": 2, "learning_rate": 1e-2, "disable_tqdm": True}
    args, callback = TrainingArguments("run", deepspeed=config, bf16=True, **settings), MXShardCallback()
    trainer = Trainer(llama(), args, train_dataset=dataset(), callbacks=[callback])
    trainer.train()
    trainer.save_model("saved")
    dist.barrier()
    masters, cast = masters_of(trainer.deepspeed), callback.handle.report().cast
    assert len(cast) == 14 and "mxshard/error_mean" in trainer.state.log_history[0]
    assert_model_holds(trainer.deepspeed, masters, cast)
    for folder in ("saved", "run/checkpoint-2"):
        saved = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
        assert_same_weights(saved, {name: master.bfloat16() for name, master in masters.items()})


def fine_tune(folder):
    set_up(folder)
    check_a_quantized_start(check_a_start_from_bf16())
    check_trainer()


def test_fine_tuning_and_trainer(tmp_path):
    run_ranks(2, fine_tune, tmp_path)
