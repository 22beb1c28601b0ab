"""mxshard.AdamW on one device."""

import copy
import io
import math
import pickle

import numpy as np
import oracle_moments
import pytest
import torch
from torch import nn

import mxshard as mx
from mxshard.optim.adamw import adopt
from mxshard.optim.places import Place
from mxshard.runtime import dispatch

BF16, FP32 = torch.bfloat16, torch.float32


def normal(shape, seed, device="cpu", dtype=FP32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def train(optimizer, steps, first=0):
    for step in range(first, first + steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = normal(param.shape, 100 + step, param.device, param.dtype)
        optimizer.step()
    return optimizer


def bits_of(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    tensors = [each for param in params for each in (param, *optimizer.state[param].values())]
    return [each.detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes() for each in tensors]


def words_of(state):
    return state["moments_high"].short() * 256 + state["moments_low"]


def load_words(optimizer, words, step):
    state = {"step": step, "moments_high": (words >> 8).char(), "moments_low": words.byte()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})


def test_fp32_state_follows_torch(device):
    ours = [nn.Parameter(normal(shape, 0, device)) for shape in [(3, 33, 50), (7,), (), (0, 4)]]
    ours.append(nn.Parameter(normal((2, 3, 4, 5), 0, device).to(memory_format=torch.channels_last)))
    theirs = copy.deepcopy(ours)

    def build(kind, params, **options):
        unusual = {"lr": torch.tensor(0.1), "maximize": True, "betas": (0.5, 0.9), "weight_decay": 0.3, "eps": 0.01}
        optimizer = kind([{"params": params[:1]} | unusual, {"params": params[1:]}], lr=0.05, **options)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    runs = build(mx.AdamW, ours, state="fp32"), build(torch.optim.AdamW, theirs, foreach=False)
    for step in range(3):
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if index == step else normal(a.shape, step + 1, device)
        for optimizer, scheduler in runs:
            optimizer.step()
            scheduler.step()
        torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=2e-7)
    states = runs[0][0].torch_state_dict()["state"], runs[1][0].state_dict()["state"]
    torch.testing.assert_close(*states, rtol=2e-6, atol=2e-7, check_device=False)


def test_fp32_state_keeps_a_subnormal_second_moment(device):
    param = torch.zeros(8, device=device)
    param.grad = torch.full_like(param, 1e-18)
    mx.AdamW([param], lr=1.0, eps=0.0, state="fp32").step()
    assert (param + 1).abs().max() < 1e-3


def test_every_stored_word_has_the_value_of_version_1():
    words = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    words = words[words & 511 != 511]
    optimizer = mx.AdamW([torch.zeros(len(words))])
    load_words(optimizer, words, 3)
    given = optimizer.torch_state_dict()
    first, root = (each.astype(np.float32) for each in oracle_moments.decode(words))
    assert np.array_equal(given["state"][0]["exp_avg"], first)
    assert np.array_equal(given["state"][0]["exp_avg_sq"], torch.from_numpy(root).square())
    optimizer.load_state_dict(given)
    assert torch.equal(words_of(optimizer.state_dict()["state"][0]), words)


def test_moments_are_rounded_by_their_place_and_step(device):
    """With both betas zero, the moments are the gradient and its size. A GPU's root of a square may be a bit off."""
    sizes = 2.0 ** torch.randint(-50, 61, (2500,), generator=torch.Generator().manual_seed(0))
    param = torch.zeros(2500, device=device)
    param.grad = (normal(2500, 1, dtype=BF16).float() * sizes).to(device)
    optimizer = mx.AdamW([param], betas=(0.0, 0.0))
    optimizer.planner.flat_starts[param] = start = 2**32 - 1000
    load_words(optimizer, torch.zeros(2500, dtype=torch.int16), 70_000)
    optimizer.step()
    grad = param.grad.double().cpu().numpy()
    expected = oracle_moments.encode(grad, np.abs(grad), (start + np.arange(2500)) % 2**32, 70_001)
    assert np.array_equal(words_of(optimizer.state[param]).cpu(), expected)


@pytest.mark.parametrize(("dtype", "state"), [(FP32, "8bit"), (BF16, "8bit"), (BF16, "fp32")])
def test_the_kernel_gives_the_same_bits_at_any_cut_and_follows_its_twin(kernel_device, monkeypatch, dtype, state):
    shape, whole_box = (6, 8, 100), np.s_[:, :, :]
    start = normal(shape, 0, dtype=dtype)
    sizes = 10 ** (4 * normal(shape, 1))
    sizes[0, 0, :3], start[0, 1, :2] = torch.tensor([0, math.inf, math.nan]), 0

    def run(device, box, place=None, shift=0):
        def own(x):
            return torch.cat([x.new_zeros(shift), x[box].flatten()]).to(device)[shift:]

        optimizer = mx.AdamW([param := own(start)], lr=1e-3, state=state)
        for step in range(3):
            param.grad = own((normal(shape, step + 2) * sizes).to(dtype))
            if place:
                monkeypatch.setattr("mxshard.optim.planning.Place", lambda *_: place)
            optimizer.step()
        results = [param, *(value for key, value in optimizer.state[param].items() if key != "step")]
        return [each.cpu().float().nan_to_num(12345).view(start[box].shape) for each in results]

    whole = run(kernel_device, whole_box)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "TRITON_DEVICES", set())
        twin = run("cpu", whole_box)
    for ours, theirs in zip(whole, twin, strict=True):
        if kernel_device.type == "cpu":
            assert torch.equal(ours, theirs)
        else:  # its roots and quotients are not the nearest, which moves a rare code by one
            assert torch.isclose(ours, theirs, rtol=1e-5, atol=0).float().mean() > 0.97
    cuts = [
        (np.s_[1:4], Place(800), 1),
        (np.s_[:, 3:], Place(300, 500, 300), 0),
        (np.s_[:, 1:7, 9:], Place(109, 91, 9, 546, 200), 0),
    ]
    for box, place, shift in cuts:
        for part, expected in zip(run(kernel_device, box, place, shift), whole, strict=True):
            assert torch.equal(part, expected[box]), place


@pytest.mark.parametrize("beta2", [0.95, 0.999])
def test_moments_follow_gradients_that_change_size(beta2):
    params, steps = [torch.zeros(2000) for _ in range(2)], round(1.5 / (1 - beta2))
    optimizers = mx.AdamW(params[:1], betas=(0.9, beta2)), torch.optim.AdamW(params[1:], betas=(0.9, beta2))
    before, after = (normal(2000, seed).exp() * 10 ** torch.linspace(-10, 0, 2000) for seed in (0, 1))
    for step in range(steps):
        params[0].grad = params[1].grad = normal(2000, step + 2) * (before if step < steps // 3 else after)
        for optimizer in optimizers:
            optimizer.step()
    ours, theirs = optimizers[0].torch_state_dict()["state"][0], optimizers[1].state[params[1]]
    ratios = (ours["exp_avg_sq"] / theirs["exp_avg_sq"]).sqrt()
    assert abs(ratios.mean() - 1) < 0.02 and (ratios - 1).abs().median() < 0.1 and ratios.min() > 0.5
    assert (params[0] - params[1]).norm() < 0.15 * params[1].norm()


@pytest.mark.parametrize("size", [1e2, 1e7, 1e12, 1e18, 1e30])
def test_huge_gradients_move_a_parameter_as_far_as_in_torch(size):
    """At the last size, the second moment is infinite and nothing moves."""
    params = [torch.zeros(2000) for _ in range(2)]
    optimizers = mx.AdamW(params[:1]), torch.optim.AdamW(params[1:])
    sizes = size * torch.linspace(0.5, 1, 2000)
    for step in range(200):
        params[0].grad = params[1].grad = (1 + normal(2000, step)) * sizes
        for optimizer in optimizers:
            optimizer.step()
    assert (params[0] - params[1]).norm() <= 0.2 * params[1].norm()
    assert (params[0].mean() - params[1].mean()).abs() <= 0.05 * params[1].mean().abs()


def test_a_root_that_is_stored_as_zero_does_not_blow_up_its_update():
    param = torch.zeros(1000)
    optimizer = mx.AdamW([param], lr=1.0, eps=0.0)
    for size in 1e-13, 0.0, 0.0:
        param.grad = torch.full_like(param, size)
        optimizer.step()
    assert (words_of(optimizer.state[param]) & 511 == 0).any() and param.abs().max() < 3


@pytest.mark.parametrize("state", ["8bit", "fp32"])
def test_a_bf16_parameter_keeps_small_updates(state):
    """Each is a tenth of the remainder's step."""
    param = torch.full((4096,), 1.5, dtype=BF16)
    optimizer = mx.AdamW([param], lr=3e-6, betas=(0.9, 0.95), weight_decay=0, state=state)
    param.grad = torch.ones_like(param)
    for _ in range(200):
        optimizer.step()
    moved = 1.5 - param.double() - optimizer.state[param]["remainder"] * 2.0**-15
    assert abs(moved.mean() / 6e-4 - 1) < 0.02
    assert sum(value.nbytes for value in optimizer.state[param].values()) == 4096 * {"8bit": 3, "fp32": 9}[state] + 8


def test_an_overwritten_bf16_parameter_keeps_its_new_values(device):
    param = normal(600, 0, device, BF16)
    optimizer = train(mx.AdamW([param]), 1)
    new = normal(600, 1, device, BF16) * (torch.arange(600, device=device) % 2)
    param.copy_(new)
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, 1)
    assert optimizer.state[param]["remainder"].any() and torch.equal(param, new)


def test_a_gradient_that_is_not_finite_harms_only_its_element(device):
    results = []
    for bad in [1.0, 1.0], [math.nan, math.inf]:
        optimizer = mx.AdamW([param := normal(64, 0, device)])
        param.grad = torch.cat([torch.tensor(bad), normal(62, 1)]).to(device)
        optimizer.step()
        train(optimizer, 1)
        results.append((param, words_of(optimizer.state[param])))
    assert param[:2].isnan().all() and optimizer.torch_state_dict()["state"][0]["exp_avg_sq"][0].isnan()
    assert all(torch.equal(clean[2:], harmed[2:]) for clean, harmed in zip(*results, strict=True))


@pytest.mark.parametrize("state", ["8bit", "fp32"])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_saved_or_copied_optimizer_goes_on_bit_for_bit(dtype, state):
    params = [normal((5, 9), 0, dtype=dtype)]
    optimizer = train(mx.AdamW(params, lr=0.01, state=state), 3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded, copied = mx.AdamW([params[0].clone()], state=state), pickle.loads(pickle.dumps(optimizer))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert bits_of(train(optimizer, 2, 3)) == bits_of(train(loaded, 2, 3)) == bits_of(train(copied, 2, 3))


@pytest.mark.parametrize(("state", "error"), [("8bit", 0.05), ("fp32", 1e-4)])
def test_state_goes_to_and_from_torch(state, error):
    theirs = train(torch.optim.AdamW([normal(999, 0)], lr=0.01, betas=(0.8, 0.9), fused=True), 5)
    ours, back = mx.AdamW([torch.zeros(999)], state=state), torch.optim.AdamW([torch.zeros(999)])
    ours.load_state_dict(theirs.state_dict())
    back.load_state_dict(ours.torch_state_dict())
    assert back.param_groups[0].keys() == theirs.param_groups[0].keys()
    theirs.param_groups[0]["params"][0].zero_()
    expected, *others = (train(each, 1, 5).param_groups[0]["params"][0] for each in (theirs, ours, back))
    assert all((other - expected).norm() < error * expected.norm() for other in others)


def test_a_scaler_skips_a_step_and_autograd_sees_the_others(device):
    param = nn.Parameter(normal(8, 0, device))
    optimizer, scaler = mx.AdamW([param], fused=True), torch.amp.GradScaler(device.type)
    for factor in math.inf, 1.0:
        optimizer.zero_grad()
        stale = param.square().sum()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    state = optimizer.torch_state_dict()["state"][0]
    assert state["step"] == 1 and (state["exp_avg"] - 0.1).abs().max() < 0.02
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_an_adopted_optimizer_keeps_its_scheduler_and_state(earlier_steps):
    params = [nn.Parameter(normal(99, 0)) for _ in range(2)]
    adopted, theirs = (train(torch.optim.AdamW([param], lr=0.1, fused=True), earlier_steps) for param in params)
    (ours := mx.AdamW(params[1:])).load_state_dict(theirs.state_dict())
    schedulers = [torch.optim.lr_scheduler.LinearLR(each, 0.1, total_iters=3) for each in (adopted, ours)]
    adopt(adopted, "8bit")
    for scheduler, param in 3 * list(zip(schedulers, params, strict=True)):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(param.square().sum()).backward()
        scaler.step(scheduler.optimizer)
        scheduler.step()
        scheduler.optimizer.zero_grad()
    assert bits_of(adopted) == bits_of(ours) and adopted.param_groups[0]["lr"] == pytest.approx(0.1)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_quantized_start_is_spread_and_the_next_pass_sees_each_step(dtype):
    model = nn.Sequential(nn.Linear(64, 64, bias=False, dtype=dtype))
    model[0].weight.data = start = mx.quantize(normal((64, 64), 0), mx.SQUARE).dequantize(dtype)
    start, eye = start.clone(), torch.eye(64, dtype=dtype)
    mx.enable(model)
    optimizer = mx.AdamW(model.parameters(), lr=1e-4, weight_decay=0)
    for _ in range(10):
        model(eye).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(model(eye).T, mx.quantize(model[0].weight.detach(), mx.SQUARE).dequantize(dtype))
    assert (model(eye).T != start).float().mean() > 0.03  # unspread, only the smallest weights would have moved


def test_a_step_follows_parameters_and_state_that_have_moved(device):
    still, moved = (train(mx.AdamW([normal(size, 0, device) for size in (5, 6)]), 1) for _ in range(2))
    first, second = moved.param_groups[0]["params"]
    first.data = first.data.clone()
    moved.state[second] = {key: value.clone() for key, value in moved.state[second].items()}
    assert bits_of(train(moved, 1)) == bits_of(train(still, 1))


def test_a_weight_that_is_listed_twice_is_stepped_once():
    once, twice = normal(9, 0), normal(9, 0)
    train(mx.AdamW([once]), 2)
    with pytest.warns(UserWarning, match="duplicate"):
        train(mx.AdamW([twice, twice]), 2)
    assert torch.equal(once, twice)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "4bit"}, 'state must be "8bit" or "fp32"'),
        ({"amsgrad": True}, "no amsgrad"),
        ({"differentiable": True}, "no differentiable"),
        ({"lr": -1.0}, "learning rate"),
        ({"betas": (0.9, 0.9999)}, 'use state="fp32"'),
        ({"betas": (0.99, 0.9)}, 'use state="fp32"'),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        mx.AdamW([torch.zeros(2)], **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda params, _: setattr(params[1], "data", params[0].data), "in the memory of another"),
        (lambda params, _: setattr(params[1], "data", params[1].data.half()), "has dtype torch.float16"),
        (lambda params, _: setattr(params[1], "data", params[1].data.bfloat16()), "changing a parameter's dtype"),
        (lambda params, _: setattr(params[1], "data", torch.zeros(9)), r"has shape \(4,\), not \(9,\)"),
        (lambda params, _: setattr(params[1], "grad", params[1].grad.to_sparse()), "sparse gradient"),
        (lambda params, _: params[1].untyped_storage().resize_(0), "was freed"),
        (lambda params, _: params[1].grad.untyped_storage().resize_(0), "was freed"),
        (lambda _, state: state.update(moments_low=state["moments_low"].float()), "low of parameter 1 .* has dtype"),
    ],
)
def test_a_refused_step_changes_nothing(spoil, message):
    params = [normal(4, 0), normal(4, 1)]
    optimizer = train(mx.AdamW(params), 1)
    before = params[0].clone()
    spoil(params, optimizer.state[params[1]])
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert torch.equal(params[0], before) and optimizer.state[params[0]]["step"] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda group, _: group.update(state_version=2), "upgrade mxshard"),
        (lambda group, _: group.update(amsgrad=True), "no amsgrad"),
        (lambda group, _: group.update(params=[0, 1]), r"groups of \[2\] parameters"),
        (lambda _, state: state.update(moments_low=state["moments_low"].bfloat16()), "was converted to torch.bfloat16"),
        (lambda _, state: state.update(moments_low=state["moments_low"][:2]), "has shape"),
        (lambda _, state: state.update(exp_avg=torch.zeros(4)), "neither that of mxshard.AdamW nor of torch's"),
    ],
)
def test_a_refused_load_changes_nothing(spoil, message):
    stored = train(mx.AdamW([normal(4, 0)], lr=0.5), 2).state_dict()
    spoil(stored["param_groups"][0], stored["state"][0])
    optimizer = train(mx.AdamW([normal(4, 0)]), 1)
    before = bits_of(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_state_dict(stored)
    assert bits_of(optimizer) == before and optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.gpu
def test_a_captured_step_replays_with_the_bits_of_eager_ones():
    results = []
    for is_captured in False, True:
        params = [normal(5000, 0, "cuda"), normal((3, 1000), 1, "cuda", BF16)]
        rate = torch.tensor(0.01, device="cuda")
        optimizer = train(mx.AdamW(params, rate), 1)
        step = optimizer.step
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            step = graph.replay
        for number in range(4):
            for param in params:
                param.grad.copy_(normal(param.shape, number))
            rate.mul_(0.5)
            (optimizer.step if number == 2 else step)()
        results.append(bits_of(optimizer))
    assert results[0] == results[1]
