"""enable_fsdp on real ranks: the weights that modules compute with, in every way of running FSDP2."""

import copy
import warnings

import oracle
import probes
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16, assert_same_step, decoded_copy, masters_of, mlp, shard, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from traffic import Traffic

import mxshard as mx

TWO_PLANES = mx.Recipe()
RECIPES = [mx.SQUARE, mx.Recipe(("rowwise",), torch.float8_e5m2, "floor", torch.bfloat16), TWO_PLANES]


def ways_of_running(recipe):
    warnings.filterwarnings("ignore", ".*saves nothing")

    def enabled(model=None, **options):
        model = shard(model or probes.Model(), **options)
        mx.enable_fsdp(model, recipe)
        return model

    train(enabled(), recipe, foreach=True)
    train(enabled(mp_policy=BF16, reshard_after_forward=True), recipe, torch.bfloat16, fused=True)
    train(enabled(probes.Model().bfloat16(), reshard_after_forward=False), recipe, torch.bfloat16)
    train(enabled(offload_policy=CPUOffloadPolicy(pin_memory=rank_device().type == "cuda")), recipe)

    model = enabled()
    for index, block in enumerate(model.blocks):
        block.set_modules_to_forward_prefetch(list(model.blocks[index + 1 :]))
        block.set_modules_to_backward_prefetch(list(model.blocks[:index])[::-1])
    train(model, recipe)

    # Checkpoints inside the sharded module, around it, and around two of them.
    model = probes.Model()
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    train(enabled(model), recipe)
    for reentrant in (False, True):
        model = enabled()
        run = lambda block, x, r=reentrant: checkpoint(block, x, use_reentrant=r)  # noqa: E731
        train(model, recipe, forward=lambda tokens, model=model, run=run: model(tokens, run))

    # Accumulation that keeps weights between passes, and a frozen block whose backward prefetch goes unused.
    for keep in (False, True):
        model = probes.Model()
        for module in (model.embed, model.first, model.blocks[0]):
            module.requires_grad_(False)
        model = enabled(model)

        def accumulate(tokens, model=model, keep=keep):
            for last in (False, False, True):
                model.set_requires_gradient_sync(last)
                model.set_is_last_backward(last)
                model.set_reshard_after_backward(last or not keep)
                loss = model(tokens)
                if last:
                    return loss
                loss.backward()

        train(model, recipe, forward=accumulate)

    with torch.device("meta"):
        model = probes.Model()
    model = enabled(model).to_empty(device=rank_device())
    for param in model.parameters():
        nn.init.normal_(param.detach().to_local(), std=0.1)
    train(model, recipe)


def every_world_and_recipe():
    """By default, each recipe runs on one number of gloo ranks."""
    for name, recipe in zip(("square", "rowwise", "two planes"), RECIPES, strict=True):
        for world in (1, 3):
            marks = () if (world == 3) == (name == "square") else pytest.mark.slow
            yield pytest.param(world, "gloo", recipe, marks=marks, id=f"{world}-gloo-{name}")
        for world in (2, 3):
            yield pytest.param(world, "nccl", recipe, marks=pytest.mark.gpu, id=f"{world}-nccl-{name}")


@pytest.mark.parametrize(("world", "backend", "recipe"), list(every_world_and_recipe()))
def test_every_pass_sees_the_uncut_cast(world, backend, recipe):
    run_ranks(world, ways_of_running, recipe, backend=backend)


def test_the_probes_tell_the_planes_apart():
    weight = probes.Model().first.weight
    assert not torch.equal(
        *(oracle.round_trip(weight, plane, TWO_PLANES, torch.float32) for plane in TWO_PLANES.planes)
    )


def masters_changed_by_any_means():
    model, tokens = shard(probes.Model()), probes.tokens(0, rank_device())
    plain = model(tokens)
    plain.backward()
    probes.SEEN.clear()
    handle = mx.enable_fsdp(model)
    original = copy.deepcopy(model.state_dict())

    def check():
        masters = masters_of(model)
        model(tokens).backward()
        probes.assert_passes_saw(masters, mx.SQUARE)

    check()
    for param in model.parameters():
        param.data.to_local().mul_(1.3)
    check()
    model.load_state_dict({name: value * 0.7 for name, value in original.items()}, assign=True)
    check()
    model.load_state_dict(original)
    handle.remove()
    handle.remove()
    assert torch.equal(model(tokens), plain)
    probes.SEEN.clear()
    model.reshard()
    mx.enable_fsdp(model)
    check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_masters_changed_by_any_means_and_removal(backend):
    run_ranks(3, masters_changed_by_any_means, backend=backend)


def two_by_two_meshes():
    kind, x = rank_device().type, torch.randn(4, 80, generator=torch.Generator().manual_seed(0)).to(rank_device())
    hybrid = init_device_mesh(kind, (2, 2), mesh_dim_names=("replicate", "shard"))
    model = mlp((80, 100), (80, 33))
    twin = shard(decoded_copy(model), hybrid)
    with pytest.raises(ValueError, match="disagree"):
        mx.enable_fsdp(shard(model, hybrid), select=lambda name, _: dist.get_rank() != 3 or name == "0.0.weight")
    mx.enable_fsdp(model)
    assert_same_step(model, twin, x * dist.get_rank())

    mesh = init_device_mesh(kind, (2, 2), mesh_dim_names=("dp", "tp"))

    def parallel(model):
        for block in model:
            parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return shard(model, mesh["dp"])

    model = mlp((80, 192), (80, 64))
    twin = parallel(decoded_copy(model))
    mx.enable_fsdp(parallel(model))
    for _ in range(2):
        assert_same_step(model, twin, x)
    with pytest.raises(ValueError, match="tensor-parallel shards are 48 long on dimension 0"):
        mx.enable_fsdp(parallel(mlp((80, 96))))


@pytest.mark.parametrize("backend", BACKENDS)
def test_hsdp_and_tensor_parallel(backend):
    run_ranks(4, two_by_two_meshes, backend=backend)


class Checkpointed(nn.Module):
    def __init__(self, inner, function=False):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        run = (lambda x: (x @ self.inner[0].weight.T).tanh() @ self.inner[2].weight.T) if self.function else self.inner
        return checkpoint(run, x, use_reentrant=False)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def compiled_blocks(compiler):
    warnings.filterwarnings("ignore", ".*saves nothing")
    x, graphs = torch.randn(4, 80, device=rank_device()), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    def with_outliers(wrap):
        model = mlp((80, 100), (80, 100))
        for param in model.parameters():
            param.data[1, 2] = 6e3
        return nn.Sequential(*map(wrap, model))

    def compiled(model):
        torch.compiler.reset()
        return shard(nn.Sequential(*(torch.compile(block, backend=backend, fullgraph=True) for block in model)))

    for wrap in (Residual, Checkpointed):
        twin, model = compiled(decoded_copy(with_outliers(wrap))), compiled(with_outliers(wrap))
        mx.enable_fsdp(model)
        for _ in range(2):
            assert_same_step(model, twin, x)
        assert graphs
        graphs.clear()

    if compiler == "aot_eager":  # the same arithmetic as eager
        model, twin = compiled(with_outliers(Residual)), shard(with_outliers(Residual))
        for each in (model, twin):
            mx.enable_fsdp(each, TWO_PLANES)
        for _ in range(2):
            assert_same_step(model, twin, x)
        assert len(graphs) <= 2

    with pytest.raises(ValueError, match="checkpointing meets"):
        mx.enable_fsdp(compiled(with_outliers(checkpoint_wrapper)), TWO_PLANES)
    mx.enable_fsdp(model := compiled(with_outliers(Checkpointed)), TWO_PLANES)
    with pytest.raises(Exception, match="checkpointing meets"):
        model(x).sum().backward()

    # Without fullgraph, the compiler may answer that refusal by leaving the checkpoint eager, which is exact.
    torch.compiler.reset()
    model, twin = with_outliers(Checkpointed), shard(with_outliers(Checkpointed))
    for block in model:
        block.compile(backend=backend)
    for each in (shard(model), twin):
        mx.enable_fsdp(each, TWO_PLANES)
    assert_same_step(model, twin, x)


@pytest.mark.parametrize(
    ("backend", "compiler"),
    [
        pytest.param("gloo", "aot_eager", marks=pytest.mark.slow),
        pytest.param("nccl", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_compiled_blocks(backend, compiler):
    run_ranks(2, compiled_blocks, compiler, backend=backend)


def bytes_at_the_collective():
    def step(recipe, rows, **options):
        model = shard(mlp((768, rows), (768, rows)), mp_policy=BF16, **options)
        handle = recipe and mx.enable_fsdp(model, recipe)
        with Traffic() as traffic:
            model(torch.randn(1, 768)).sum().backward()
        gathered, exchanged = (sum(call.nbytes for call in traffic.of(kind)) for kind in ("allgather", "allreduce"))
        if handle:
            assert (handle.report().mxfp8_bytes, handle.report().exchange_bytes) == (gathered, exchanged)
            assert len(traffic.of("allreduce")) <= 1
        return gathered, exchanged, handle

    for rows in (384, 400):
        bf16 = step(None, rows)[0]
        for recipe in RECIPES:
            gathered, exchanged, handle = step(recipe, rows)
            assert gathered <= 0.52 * bf16 and handle.report().bf16_bytes == bf16 and not handle.report().notes
            assert (exchanged == 0) == (rows == 384 or recipe.planes == ("rowwise",))
    with pytest.warns(UserWarning, match="saves nothing"):
        gathered, _, handle = step(TWO_PLANES, 384, reshard_after_forward=False)
    assert gathered > handle.report().bf16_bytes and "saves nothing" in str(handle)


def test_bytes_at_the_collective():
    run_ranks(3, bytes_at_the_collective)


class ChunkedLoss(nn.Module):
    """Its caller applies `last`, a chunk of tokens at a time."""

    def __init__(self):
        super().__init__()
        self.norm, self.last = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, x):
        return self.norm(x)


def chunked_loss_model():
    model, mesh = ChunkedLoss(), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard([model.norm, model.last], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@torch.no_grad()
def switching_after_a_pass_that_skips_a_module():
    torch.manual_seed(0)
    model, x = chunked_loss_model(), torch.randn(2, 64)
    masters, plain = masters_of(model), model(x)
    decoded = oracle.round_trip(masters["last.weight"], "square", mx.SQUARE, torch.float32)
    handle = mx.enable_fsdp(model)
    assert torch.equal(model.last(model(x)), nn.functional.linear(plain, decoded, masters["last.bias"]))
    for chunk in model(x):
        model.last(chunk)
    handle.remove()
    assert model._get_fsdp_state()._state_ctx.iter_forward_root is None  # or the next pass waits for no optimizer
    assert torch.equal(model(x), plain)


def test_switching_after_a_pass_that_skips_a_module():
    run_ranks(2, switching_after_a_pass_that_skips_a_module)


def refusals():
    for make, options, error, message in [
        (lambda: mlp((64, 64)), {}, ValueError, "call fully_shard"),
        (lambda: "model", {}, TypeError, "model must be"),
        (lambda: shard(mlp((8, 8))), {}, ValueError, "no weight is selected.*tiny"),
        (
            lambda: shard(mlp((64, 64))),
            {"select": lambda name, _: dist.get_rank() == 0},
            ValueError,
            "rank 1: no weight",
        ),
        (lambda: shard(mlp((64, 64))), {"select": "mlp"}, TypeError, "select must be"),
        (lambda: shard(probes.Model()), {"select": lambda *_: True}, ValueError, "norm.weight, which is not a matrix"),
        (lambda: shard(mlp((64, 64))), {"recipe": RECIPES[dist.get_rank() % 2]}, ValueError, "disagree"),
        (lambda: shard(mlp((64, 64))), {"recipe": mx.Recipe(("rowwise", "square"))}, ValueError, "one plane"),
        (lambda: shard(mlp((64, 64)), reshard_after_forward=2), {}, ValueError, "integer reshard_after_forward"),
        (
            lambda: shard(mlp((64, 64)), shard_placement_fn=lambda _: Shard(1)),
            {},
            ValueError,
            "pieces of 16, which split",
        ),
    ]:
        with pytest.raises(error, match=message):
            mx.enable_fsdp(make(), **options)

    x = torch.randn(1, 64)
    handle = mx.enable_fsdp(model := shard(mlp((64, 64))))
    with pytest.raises(ValueError, match="already on"):
        mx.enable_fsdp(model)
    model.set_requires_gradient_sync(False)
    model(x).sum().backward()
    with pytest.raises(ValueError, match="being accumulated"):
        handle.remove()

    mx.enable_fsdp(model := shard(nn.Sequential(Checkpointed(mlp((64, 64))[0], function=True))), TWO_PLANES)
    with pytest.raises(RuntimeError, match="not a plain function"):
        model(x).sum().backward()
    mx.enable_fsdp(model := shard(mlp((64, 64))), TWO_PLANES)
    with pytest.raises(ValueError, match="under autocast"), torch.autocast("cpu"):
        model(x)

    mx.enable_fsdp(model := chunked_loss_model(), TWO_PLANES)
    with pytest.raises(RuntimeError, match="chunked loss"):
        for chunk in model(torch.randn(2, 64)).detach().requires_grad_():
            model.last(chunk).sum().backward()

    del (model := shard(mlp((64, 64))))[0]._get_fsdp_state()._fsdp_param_group.fsdp_params[0].mp_policy
    with pytest.raises(RuntimeError, match="does not know the FSDP2"):
        mx.enable_fsdp(model)


def test_refusals_reach_every_rank():
    run_ranks(4, refusals)


def save_or_load(folder, saving):
    model = shard(probes.Model())
    mx.enable_fsdp(model)
    if saving:
        train(model, mx.SQUARE)
        dcp.save(model.state_dict(), checkpoint_id=folder)
        masters = masters_of(model)
    else:
        model(probes.tokens(0)).backward()
        probes.SEEN.clear()
        dcp.load(model.state_dict(), checkpoint_id=folder)
        masters = masters_of(model)
    train(model, mx.SQUARE, steps=1)
    return masters


def test_checkpoints_hold_masters_and_load_anywhere(tmp_path):
    saved, loaded = run_ranks(2, save_or_load, tmp_path, True)[0], run_ranks(3, save_or_load, tmp_path, False)[0]
    plain = probes.Model().state_dict()
    dcp.load(plain, checkpoint_id=tmp_path, no_dist=True)
    for name, master in saved.items():
        assert torch.equal(loaded[name], master) and torch.equal(plain[name], master)


def hugging_face_models():
    import transformers as hf

    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    moe = hf.MixtralConfig(**sizes, num_key_value_heads=2, intermediate_size=40, num_local_experts=32)
    for config, layers, cast, skipped in [
        (hf.GPT2Config(**sizes, n_positions=32), "transformer.h", 8, {"transformer.wte.weight": "embedding"}),
        (moe, "model.layers", 12, {"lm_head.weight": "output head", "model.layers.0.mlp.gate.weight": "router gate"}),
    ]:
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(config).eval()
        twin = copy.deepcopy(model)
        for block in model.get_submodule(layers):
            fully_shard(block, mesh=init_device_mesh("cpu", (3,)))
        report = mx.enable_fsdp(fully_shard(model, mesh=init_device_mesh("cpu", (3,)))).report()
        assert len(report.cast) == cast and skipped.items() <= report.skipped.items()
        for name in report.cast:
            twin.get_parameter(name).data = oracle.round_trip(
                twin.get_parameter(name), "square", mx.SQUARE, torch.float32
            )
        tokens = probes.tokens(0)[None]
        assert torch.equal(model(tokens).logits, twin(tokens).logits)


@pytest.mark.slow
def test_hugging_face_models():
    run_ranks(3, hugging_face_models)
