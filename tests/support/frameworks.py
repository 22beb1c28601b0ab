"""What the tests of the frameworks share: a small Llama, a witness of its weights, and the examples in the docs."""

import contextlib
import functools
import io
import os
import re

import oracle
import torch
import torch.distributed as dist
from programs import ROOT
from ranks import rank_device
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import mxshard as mx
from mxshard.fsdp.private.groups import groups_of

PAGE = ROOT / "docs/frameworks.md"


def llama(seed=0):
    """On two ranks, the shards of every weight end inside a block."""
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "hidden_size": 80, "intermediate_size": 112, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2, use_cache=False))


def dataset():
    rows = torch.randint(50, (16, 4), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def run_example(heading, **names):
    """Runs the example under a heading of the page, and returns its variables."""
    (script,) = re.findall(rf"^## {heading}\n(?:(?!^## ).)*?^```python\n(.*?)^```", PAGE.read_text(), re.S | re.M)
    exec(compile(script, f"{PAGE.name}, {heading}", "exec"), names)
    return names


def act_as_launched(folder):
    """Sets torchrun's variables. Each rank is a node of its own, so that the frameworks let two share a GPU."""
    os.chdir(folder)
    rank, device = str(dist.get_rank()), rank_device()
    os.environ.update(RANK=rank, WORLD_SIZE=str(dist.get_world_size()), HF_HUB_OFFLINE="1")
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", OMP_NUM_THREADS="1")
    os.environ.update(GROUP_RANK=rank, TORCHELASTIC_RUN_ID="test")  # else Lightning starts MPI, to look for ranks there
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # only read: the ranks have already joined
    if device.type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def make_accelerate_shard_on_the_cpu():
    """Accelerate turns FSDP on for GPUs only. This makes the same settings for CPU ranks."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    initialise, fully_shard = AcceleratorState.__init__, torch.distributed.fsdp.fully_shard

    def initialise_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            fsdp_plugin.set_mixed_precision(state._mixed_precision)

    def shard_on_the_cpu(module, **options):  # a CUDA build of torch takes the GPU by default
        return fully_shard(module, **options | {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))})

    os.environ["ACCELERATE_USE_CPU"] = "true"
    AcceleratorState.__init__, torch.distributed.fsdp.fully_shard = initialise_with_fsdp, shard_on_the_cpu
    make_trainers_use_the_cpu()


def make_trainers_use_the_cpu():
    from transformers import TrainingArguments

    finish = TrainingArguments.__post_init__  # unlike `__init__`, TRL's configurations call it

    def finish_for_the_cpu(args):
        args.use_cpu = True
        finish(args)

    TrainingArguments.__post_init__ = finish_for_the_cpu


def forget_earlier_accelerators():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def set_up_accelerate():
    if rank_device().type == "cuda":
        os.environ["LOCAL_RANK"] = str(rank_device().index)  # Accelerate takes it for the index of the GPU
    else:
        make_accelerate_shard_on_the_cpu()


def set_up_lightning():
    import lightning

    device = rank_device()
    place = {"accelerator": device.type, "devices": [device.index] if device.type == "cuda" else 1}
    place["num_nodes"] = dist.get_world_size()
    lightning.Fabric = functools.partial(lightning.Fabric, **place)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer = functools.partial(lightning.Trainer, **place, **quiet, enable_checkpointing=False)


@contextlib.contextmanager
def reports_printed(times):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
    assert printed.getvalue().count("Cast to MXFP8") == (0 if dist.get_rank() else times)


def masters_of(model):
    return {name: param.detach().full_tensor() for name, param in _sharded_parameters(model).items()}


def _sharded_parameters(model):
    """Unlike `state_dict()`, this reshards nothing, and so hides no stale weight."""
    names = {module: name for name, module in model.named_modules()}
    params = [param for group in groups_of(model) for param in group.params]
    return {f"{names[param.place[0]]}.{param.place[1]}": param.sharded for param in params}


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys() and actual
    for name in expected:
        oracle.assert_same_bits(actual[name], expected[name])


class Witness:
    """Compares the weights of a Llama's blocks with their masters, whenever a layer runs.

    Args:
        model: Not yet sharded, and without adapters.
    """

    def __init__(self, model, recipe=mx.SQUARE):
        self.root, self._recipe, self._seen, self._params = model, recipe, [], {}
        layers = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
        self._initial = {layer: layer.weight.detach().clone() for layer in layers}
        for layer in layers:
            layer.register_forward_hook(self._compare)

    def _compare(self, layer, inputs, output):
        self._params = self._params or {param.place: param for group in groups_of(self.root) for param in group.params}
        param = self._params[layer, "weight"]
        assert isinstance(param.sharded, DTensor) and param.sharded.device_mesh.size() == dist.get_world_size()
        assert param.sharded.to_local().numel() < layer.weight.numel()
        with torch.inference_mode(False), torch.no_grad():
            master = param.sharded.full_tensor() if param.sharded.requires_grad else self._initial[layer]
            weight = layer.weight.detach().cpu()
        is_cast = not torch.equal(weight, master.to("cpu", weight.dtype))
        if is_cast:
            oracle.assert_same_bits(
                weight, oracle.round_trip(master, self._recipe.planes[0], self._recipe, weight.dtype)
            )
        self._seen.append((layer, is_cast, not torch.equal(master.cpu(), self._initial[layer]), weight.dtype))

    def assert_saw(self, *, cast, trained, uncast_layers=()):
        """Since the last call, every layer ran in BF16, on the cast of its master or on the master itself."""
        seen, self._seen = self._seen, []
        expected = {(layer, cast and layer not in uncast_layers, torch.bfloat16) for layer in self._initial}
        assert {(layer, is_cast, dtype) for layer, is_cast, _, dtype in seen} == expected
        assert {layer for layer, _, has_moved, _ in seen if has_moved} == (set(self._initial) if trained else set())
