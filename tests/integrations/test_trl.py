"""TRL's trainers. Importing them is slow, so one test makes all the checks."""

import importlib.util
import math

import pytest
import torch
import torch.distributed as dist
from frameworks import Witness, act_as_launched, forget_earlier_accelerators, llama, run_example, set_up_accelerate
from ranks import BACKENDS, rank_device, run_ranks

import mxshard as mx
from mxshard.compute import choice

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs TRL")

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(47))]
FULL, LORA, LORA_ON_BYTES = (False, "masters"), (True, "masters"), (True, "mxfp8")
FULL_SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1.0}


def are_ln_2(*losses, within=1e-6):
    """Some releases compute the loss in BF16."""
    return losses and all(abs(loss - math.log(2)) <= within or loss == 0.69140625 for loss in losses)


def save_a_checkpoint():
    """In BF16, with weights so large that an uncast reference is far from its policy."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    if not dist.get_rank():
        words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>").save_pretrained("start")
        model = llama()
        for param in model.parameters():
            param.data *= 4 if param.dim() > 1 else 1
        model.bfloat16().save_pretrained("start")
    dist.barrier()


def pretrained(dtype=torch.float32, **config):
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM.from_pretrained("start", dtype=dtype, **config)


def examples_for(kind):
    from datasets import Dataset

    rows = torch.randint(3, 50, (3, 4, 3), generator=torch.Generator().manual_seed(0)).tolist()
    prompt, good, bad = (["".join(f" {WORDS[index]}" for index in row) for row in column] for column in rows)
    columns = {
        "SFT": {"completion": good},
        "DPO": {"chosen": good, "rejected": bad},
        "KTO": {"completion": good, "label": [True, False] * 2},
    }
    return Dataset.from_dict({"prompt": prompt, **columns.get(kind, {})})


def reward(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def trainer_of(kind, model, options=(), *, lora=False, reference=None, **settings):
    import trl
    from peft import LoraConfig

    from mxshard.integrations.transformers import MXShardCallback

    forget_earlier_accelerators()
    defaults = {"fsdp": True, "fsdp_config": {"version": 2}, "bf16": True, "max_steps": 2, "learning_rate": 1e-3}
    defaults |= {"per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    arguments = {"train_dataset": examples_for(kind), "eval_dataset": examples_for(kind)}
    if kind in ("GRPO", "RLOO"):
        defaults |= {"beta": 0.1, "num_generations": 2, "max_completion_length": 2}
        defaults["learning_rate"] = 5e-2  # some releases compute the KL in BF16, where a small one is 0
        arguments["reward_funcs"] = reward
    if lora:
        arguments["peft_config"] = LoraConfig(target_modules="all-linear")
    if reference is not None:
        arguments["ref_model"] = reference
    args, callback = getattr(trl, f"{kind}Config")("run", **defaults | settings), MXShardCallback(**dict(options))
    return getattr(trl, f"{kind}Trainer")(model, args=args, callbacks=[callback], **arguments), callback


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_starts_at_its_reference(trainer, key):
    first, second = logged(trainer, key)
    assert first == 0 and second != 0, (first, second)


def check_each_trainer(kinds, set_ups=(FULL, LORA, LORA_ON_BYTES)):
    for kind, key in kinds.items():
        for lora, frozen in set_ups:
            witness = Witness(model := pretrained(torch.bfloat16 if lora else torch.float32))
            trainer, callback = trainer_of(kind, model, {"frozen": frozen}, lora=lora)
            witness.root = trainer.model
            trainer.train()
            witness.assert_saw(cast=True, trained=not lora)
            assert len(callback.handle.report().frozen) == (14 if frozen == "mxfp8" else 0)
            if key is None:
                assert logged(trainer, "loss")[1] < logged(trainer, "loss")[0]
            else:
                assert_starts_at_its_reference(trainer, key)


def check_the_example():
    forget_earlier_accelerators()
    example = run_example("TRL", model=pretrained(), preferences=examples_for("DPO"))
    assert are_ln_2(logged(example["trainer"], "loss")[0])
    assert example["callback"].reference_handle.report().cast == example["callback"].handle.report().cast


def check_evaluation_and_a_second_train():
    from accelerate.utils import compare_versions

    options = {"recipe": mx.Recipe(("rowwise", "colwise")), "exclude": ["*.0.mlp"], "gradients": "mxfp8"}
    settings = {"eval_on_start": True, "learning_rate": 1e-9, "max_steps": 1}
    settings["fsdp_config"] = {"version": 2, "reshard_after_forward": False}
    trainer, callback = trainer_of("DPO", pretrained(), options, **settings)
    if compare_versions("accelerate", ">=", "1.16"):  # earlier releases shard no model without its optimizer
        assert are_ln_2(trainer.evaluate()["eval_loss"])
    for _ in range(2):
        trainer.train()
        assert are_ln_2(logged(trainer, "eval_loss")[-1], within=1e-3)
    assert len(callback.reference_handle.report().cast) == 11
    callback.handle.remove()
    with pytest.raises(ValueError, match=r"only one of model and ref_model is cast.*reference_handle"):
        trainer.evaluate()
    callback.reference_handle.remove()
    assert are_ln_2(trainer.evaluate()["eval_loss"], within=1e-3)


def check_a_frozen_reference_beside_adapters():
    """The glob fits only the policy's names, and the layers multiply in FP8."""
    has_fp8 = rank_device().type == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    options = {"frozen": "mxfp8", "exclude": ["base_model.*.1.mlp.up_proj.base_layer"]}
    options["compute"] = "fp8" if has_fp8 else "decoded"
    model, reference = pretrained(torch.bfloat16), pretrained(torch.bfloat16).requires_grad_(False)
    trainer, callback = trainer_of("DPO", model, options, lora=True, reference=reference, eval_on_start=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "SHORTEST_SIDE", 32)
        trainer.train()
    report = callback.reference_handle.report()
    assert len(report.cast) == 13 and len(report.fp8) == 13 * has_fp8
    assert are_ln_2(*logged(trainer, "eval_loss"))
    assert_starts_at_its_reference(trainer, "rewards/chosen")


def check_four_bits():
    for options, lora in ({"recipe": mx.NVFP4}, False), ({"frozen": "nvfp4"}, True):
        trainer, callback = trainer_of("DPO", pretrained(), options, lora=lora)
        trainer.train()
        assert list(callback.handle.report().formats.values()) == ["NVFP4"] * 14
        assert_starts_at_its_reference(trainer, "rewards/chosen")
    trainer, _ = trainer_of("DPO", pretrained(), {"frozen": "nvfp4"}, lora=True, reference=pretrained())
    with pytest.raises(ValueError, match="leave ref_model out"):
        trainer.train()


def check_a_synchronized_reference(reshard_after_forward):
    settings = FULL_SYNC | {"fsdp_config": {"version": 2, "reshard_after_forward": reshard_after_forward}}
    model = pretrained()
    model.model.layers[0].requires_grad_(False)
    trainer, _ = trainer_of("DPO", model, {"frozen": "mxfp8"}, **settings)
    trainer.train()
    name = "model.layers.1.mlp.up_proj.weight"
    assert not torch.equal(trainer.ref_model.get_parameter(name).full_tensor().cpu(), pretrained().get_parameter(name))
    assert are_ln_2(*logged(trainer, "loss"))


def check_a_synchronized_reference_in_bf16():
    options = {"recipe": mx.Recipe(("square",), round_through=torch.bfloat16)}
    trainer, _ = trainer_of("DPO", pretrained(torch.bfloat16), options, **FULL_SYNC)
    trainer.train()
    assert logged(trainer, "rewards/chosen") == [0, 0]


def check_another_architecture():
    trainer, callback = trainer_of("DPO", pretrained(num_hidden_layers=1), reference=pretrained(), max_steps=1)
    trainer.train()
    assert len(callback.handle.report().cast) == 7 and len(callback.reference_handle.report().cast) == 14


def check_refusals():
    with pytest.raises(ValueError, match="set precompute_ref_log_probs=False"):
        trainer_of("DPO", pretrained(), lora=True, precompute_ref_log_probs=True)
    trainer, callback = trainer_of("DPO", pretrained(torch.bfloat16), sync_ref_model=True)
    with pytest.raises(ValueError, match=r"sync_ref_model=True would round.*dtype=torch.float32"):
        trainer.train()
    assert callback.handle is None


def train_in_every_way(folder, longer_checks):
    act_as_launched(folder)
    set_up_accelerate()
    save_a_checkpoint()
    check_each_trainer({"DPO": "rewards/chosen"})
    check_each_trainer({"SFT": None, "GRPO": "kl"}, [FULL, LORA_ON_BYTES])
    check_the_example()
    check_evaluation_and_a_second_train()
    check_a_frozen_reference_beside_adapters()
    check_four_bits()
    check_a_synchronized_reference(reshard_after_forward=True)
    check_a_synchronized_reference(reshard_after_forward=False)
    check_a_synchronized_reference_in_bf16()
    check_refusals()
    if longer_checks:
        check_each_trainer({"SFT": None, "GRPO": "kl"}, [LORA])
        check_each_trainer({"KTO": "rewards/chosen", "RLOO": "kl"})
        check_another_architecture()


@pytest.mark.parametrize("backend", BACKENDS)
def test_sft_dpo_and_grpo(backend, tmp_path, pytestconfig):
    run_ranks(2, train_in_every_way, tmp_path, pytestconfig.getoption("slow"), backend=backend)
