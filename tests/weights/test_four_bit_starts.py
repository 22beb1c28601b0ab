"""Ties, spreading and health with four bits, on real ranks."""

from unittest import mock

import oracle
import pytest
import samples
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import BACKENDS, run_ranks
from starts import DIRECTIONS, Drifting, Run, assert_equal, cast, movement, spread, weights
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard

import mxshard as mx
from mxshard.weights.starts import preparing

RECIPES = mx.NVFP4, mx.MXFP4, mx.NVFP4_SQUARE
LAYOUTS = ("zero", {}), ("fsdp", {}), ("fsdp", {"shard_placement_fn": lambda param: Shard(param.dim() - 2)})


def tied_weights():
    """NVFP4 has most ties where 21 divides the amax's mantissa."""
    start = weights()
    start["0.weight"][0, 0] = 21 / 128
    return start


def changed_codes(first, second):
    """A new global scale moves every value, by far less than a step."""
    return sum(int(((first[name] - second[name]).abs() > 1e-5).sum()) for name in first)


def starts_from_16_bits():
    start, results = tied_weights(), []
    for recipe in RECIPES:
        expected = {name: cast(each, recipe) for name, each in start.items()}
        for kind, options in LAYOUTS:
            run = Run(kind, start, 0, recipe, **options)
            assert_equal(run.step(), expected)
            assert_equal(run.step(), expected)
            results.append(masters := run.masters())
            assert all(torch.equal(masters[name].bfloat16().float(), start[name]) for name in start)

            run = Run(kind, start, 1e-8, recipe, **options)
            run.handle.health()
            first, second = run.step(), run.step()
            assert abs(run.handle.health().summary()["movement_mean"]) < 30
            left_on_ties = {name: cast(start[name] + 1e-8 * DIRECTIONS[name], recipe) for name in start}
            assert changed_codes(first, second) <= changed_codes(first, left_on_ties) // 25
            assert changed_codes(first, left_on_ties) > 100
    return results


@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_are_moved_whatever_the_cut_and_keep_their_bytes(backend):
    results = run_ranks(2, starts_from_16_bits, backend=backend)[0]
    for index, result in enumerate(results):
        assert_equal(result, results[index - index % len(LAYOUTS)])


def starts_from_quantized_weights():
    for earlier, recipe in ((mx.NVFP4, mx.NVFP4), (mx.MXFP4, mx.MXFP4), (mx.SQUARE, mx.MXFP4)):
        start, results = {name: cast(each, earlier) for name, each in weights().items()}, []
        for kind, options in LAYOUTS:
            run = Run(kind, start, 1e-4, recipe, **options)
            assert_equal(first := run.step(), {name: cast(each, recipe) for name, each in start.items()})
            results.append(run.masters())
            assert 0.75 < movement(first, run.step(), 1e-4) < 1.25
            assert 0.07 < run.handle.health().summary()["error_mean"] < 0.14
            assert_equal(results[-1], results[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantized_start_just_trains_in_four_bits(backend):
    run_ranks(2, starts_from_quantized_weights, backend=backend)


def refuses_another_recipe():
    start = {name: cast(each[..., :320].contiguous(), mx.NVFP4) for name, each in weights().items()}
    for kind in ("zero", "fsdp"):
        with pytest.raises(ValueError, match=r"pass recipe=mxshard\.NVFP4,"):
            Run(kind, start, recipe=mx.MXFP4)
        run = Run(kind, {name: torch.randn_like(each) for name, each in start.items()}, recipe=mx.MXFP4)
        with pytest.raises(ValueError, match=r"pass recipe=mxshard\.NVFP4,"):
            run.load(start)
            run.step()


def test_four_bits_under_another_recipe_are_refused_before_training():
    run_ranks(2, refuses_another_recipe)


def test_four_bits_along_the_inputs_of_a_transposed_weight_are_refused():
    class Conv1D(Drifting):
        pass

    model = nn.Sequential(Conv1D("0.weight", cast(samples.weight((64, 256)), mx.MXFP4).T.contiguous()))
    with pytest.raises(ValueError, match=r"along its inputs.*from_pretrained"):
        mx.ZeroOptimizer(model, torch.optim.SGD, mx.MXFP4)


def resumes_with_dead_inputs(folder):
    """Half of each weight is never updated, and so keeps the values of its checkpoint."""
    for direction in DIRECTIONS.values():
        direction[..., ::2] = 0
    for recipe in (mx.NVFP4, mx.MXFP4, mx.SQUARE):
        for kind in ("zero", "fsdp"):
            run = Run(kind, tied_weights(), 3e-3, recipe)
            for _ in range(3):
                run.step()
            dcp.save(run.state(), checkpoint_id=folder)
            dcp.load((resumed := Run(kind, weights(1), 3e-3, recipe)).state(), checkpoint_id=folder)
            for _ in range(2):
                assert_equal(resumed.step(), run.step())
            assert_equal(resumed.masters(), run.masters())


def test_a_resumed_run_does_not_move_ties_again(tmp_path):
    run_ranks(2, resumes_with_dead_inputs, tmp_path)


@pytest.mark.parametrize("recipe", samples.FOUR_BITS.values(), ids=samples.FOUR_BITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spreading_keeps_the_bytes(recipe, dtype):
    values = samples.weight((2, 50, 67))
    values[0, :32, :32] = 0
    start = cast(values, recipe).to(dtype)
    oracle.assert_exact(mx.quantize(moved := spread(start, recipe), recipe), start, recipe)
    assert (moved != start).float().mean() > 0.6 and not moved[0, :32, :32].any()


def searches_once(recipe):
    """Not in each of a step's passes; but again if the same values are loaded after an update."""
    run = Run("fsdp", start := tied_weights(), 0, recipe)
    with mock.patch.object(preparing, "move_off_ties", wraps=preparing.move_off_ties) as move:
        for _ in range(3):
            run.model(torch.zeros(())).backward()
    assert move.call_count == len(start)
    run.optimizer.step()
    moved = run.masters()
    run.load(start)
    run.step()
    assert_equal(run.masters(), moved)


def replicas_agree(recipe):
    """The second replica does not use its second weight."""
    model = nn.Sequential(*(Drifting(*pair) for pair in tied_weights().items()))
    model.forward = lambda loss: model[0](loss if dist.get_rank() else model[1](loss))
    fully_shard(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))
    model.set_reduce_scatter_unused_params(True)
    mx.enable_fsdp(model, recipe)
    model(torch.zeros(())).backward()
    return model[1].weight.to_local().detach()


@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_ties_are_searched_for_once_in_a_step(recipe):
    run_ranks(1, searches_once, recipe)


@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a newer torch")
def test_a_replica_that_does_not_use_a_weight_moves_its_ties_too():
    first, second = run_ranks(2, replicas_agree, mx.MXFP4)
    assert torch.equal(first, second) and not torch.equal(first, tied_weights()["1.weight"])
