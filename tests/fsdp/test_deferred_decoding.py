"""Under "auto", a gather writes no values for weights that only fused layers read. Anything else still finds them."""

import contextlib
import copy
import functools

import oracle
import pytest
import torch
from decoders import causal_model, tokens
from ranks import BACKENDS, rank_device, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mxshard as mx
from mxshard.compute import choice
from mxshard.compute.watching import Deferral
from mxshard.core import plan

FEWEST_TOKENS = 8


class Run:
    """Each way of using the model is a method, which is called before the second step and may return a context."""

    def __init__(self, mesh, defers):
        torch.compiler.reset()
        Deferral.is_allowed = defers
        self.model = causal_model(depth=1, dtype=torch.bfloat16, use_cache=False).to(rank_device())
        self.model.set_attn_implementation("eager")
        (self.layer,) = self.model.model.layers
        for module in (self.layer, self.model):
            fully_shard(module, mesh=mesh)
        mx.enable(self.model)
        self.master = self.layer.mlp.up_proj.weight
        self.ids = tokens(rank_device())
        self.seen = []
        self.had_memory = []
        self.before_the_layer = lambda: None
        self.layer.forward = functools.partial(self._forward, self.layer.forward)

    def _forward(self, forward, *args, **kwargs):
        """A wrapper sees the layer as a hook does, and mxshard cannot know of it."""
        self.before_the_layer()
        output = forward(*args, **kwargs)
        self._note_memory()
        return output

    @torch.compiler.disable
    def _note_memory(self):
        with torch._C.DisableTorchFunctionSubclass():
            self.had_memory.append(self.layer.mlp.down_proj.weight.untyped_storage().nbytes() > 0)

    def step(self):
        output = self.model(self.ids, labels=self.ids)
        output.loss.backward()
        self.seen += output.logits.detach(), self.master.grad.to_local().clone()

    def read(self, *_):
        self.seen.append(self.layer.self_attn.k_proj.weight.detach().clone())

    def untouched(self):
        pass

    def read_before_the_layer(self):
        self.before_the_layer = self.read

    def hook_that_passes_the_subclass_by(self):
        def read(*_):
            self.seen.append(self.layer.mlp.up_proj.weight.as_subclass(torch.Tensor).clone())

        self.layer.register_forward_pre_hook(read)

    def deep_copy(self):
        self.before_the_layer = lambda: self.seen.append(copy.deepcopy(self.layer.mlp.up_proj.weight) + 0)

    def compiled_read(self):
        doubled = torch.compile(lambda weight: 2 * weight, backend="eager", fullgraph=True)
        self.before_the_layer = lambda: self.seen.append(doubled(self.layer.mlp.up_proj.weight))

    def hook_inside(self):
        self.layer.mlp.register_forward_hook(lambda *_: None)

    def hook_in_the_backward_pass(self):
        def on_the_output_of_the_layer(_, args):
            args[0].register_hook(self.read)

        self.model.model.norm.register_forward_pre_hook(on_the_output_of_the_layer)

    def write(self):
        self.before_the_layer = lambda: self.layer.mlp.up_proj.weight.data.mul_(0.5)

    def few_tokens(self):
        self.ids = self.ids[:1, :4]

    def few_tokens_once(self):
        ids = self.ids
        for self.ids in (ids[:1, :4], ids):
            self.step()

    def unshard(self):
        self.layer.unshard()
        self.read()
        self.layer.reshard()

    def kept_after_the_backward_pass(self):
        self.layer.set_reshard_after_backward(False)

    def kept_after_the_forward_pass(self):
        self.layer.set_reshard_after_forward(False)

    def checkpointing(self):
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def offloaded_activations(self):
        return torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)

    def compiled(self):
        (forward,) = self.layer.forward.args
        self.layer.forward = functools.partial(self._forward, torch.compile(forward, backend="eager", fullgraph=True))


def in_each_way(ways):
    choice.SHORTEST_SIDE = 128
    choice.fewest_tokens = lambda *_, **__: FEWEST_TOKENS
    given = plan.Choice
    plan.Choice = lambda *args: given(*args[:4], "fp8", args[5])
    mesh = init_device_mesh(rank_device().type, (1,))
    for way in ways:
        runs = []
        for defers in (False, True):
            runs.append(run := Run(mesh, defers))
            run.step()
            with way(run) or contextlib.nullcontext():
                run.step()
                run.step()
        decoded, deferred = runs
        assert all(decoded.had_memory)
        assert not deferred.had_memory[0]
        assert deferred.had_memory[-1] != (way in (Run.untouched, Run.few_tokens_once)), way
        for found, expected in zip(deferred.seen, decoded.seen, strict=True):
            oracle.assert_same_bits(found.detach(), expected.detach())


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_use_of_a_weight_can_tell(backend):
    ways = list(vars(Run).values())
    run_ranks(1, in_each_way, [each for each in ways[ways.index(Run.untouched) :] if callable(each)], backend=backend)
