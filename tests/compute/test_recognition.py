"""A module is fused only if its result depends on nothing that is not checked."""

import contextlib
import copy
import enum
import functools
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxshard as mx
from launch.llama import FeedForward, LlamaConfig
from mxshard.compute import choice

FUSED = "FP8 GEMMs in a gated MLP"
USES_RELU, SEEN = False, []
X = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))


class Kind(enum.Enum):
    RELU, SILU = range(2)


class MLP(nn.Module):
    def __init__(self, number=0):
        super().__init__()
        torch.manual_seed(0)
        self.b, self.c, self.a = (nn.Linear(*sides, bias=False) for sides in ((64, 96), (96, 64), (64, 96)))
        self.number, self.kind, self.seen = number, Kind.RELU, []
        self.act, self.norm = nn.GELU(), nn.LayerNorm(64)
        self.tanh_gelu = functools.partial(F.gelu, approximate="tanh")
        self.config = types.SimpleNamespace(negates=False)
        self.register_buffer("mask", None)

    def gated(self, x, activation=F.silu):
        return self.c(activation(self.a(x)) * self.b(x))

    @property
    def is_lucky(self):
        return random.random() < 2


def with_forward(forward):
    return type("Written", (MLP,), {"forward": forward})()


@pytest.fixture(autouse=True)
def small_layers_use_fp8(monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 32)


def enable(model):
    return mx.ZeroOptimizer(nn.Sequential(model), torch.optim.SGD, compute="fp8")


def path_of(optimizer):
    (path,) = set(optimizer.report().paths.values())
    return path


def is_fused(y):
    return type(y.grad_fn).__name__ == "GatedMLPBackward"


def through_locals(self, hidden: torch.Tensor, residual=None) -> torch.Tensor:
    """A docstring."""
    up, gate = self.b(hidden), self.a(hidden)
    gate = nn.functional.silu(gate, inplace=False)
    hidden = up * gate
    return self.c(hidden) if residual is None else self.c(hidden) + residual


def through_a_closure(functional=F):
    return lambda m, x: m.c(functional.silu(m.a(x)) * m.b(x))


PLAIN = {
    "one line": lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)),
    "locals": through_locals,
    "a closure": through_a_closure(),
    "no source": eval("lambda m, x: m.c(F.silu(m.a(x)) * m.b(x))", {"F": F}),
    "a method": lambda m, x: m.gated(x),
    "a child": lambda m, x: m.gated(x, m.act),
    "a partial": lambda m, x: m.gated(x, activation=m.tanh_gelu),
    "functions": lambda m, x: m.c(torch.mul(m.a(x), F.gelu(F.linear(x, m.b.weight)))),
}


@pytest.mark.parametrize("name", [*PLAIN, "launch/llama.py"])
def test_a_plainly_written_mlp_is_fused(name):
    mlp = with_forward(PLAIN[name]) if name in PLAIN else FeedForward(LlamaConfig(dim=64, hidden=96))
    expected = mlp(X)
    assert path_of(enable(mlp)) == FUSED and is_fused(y := mlp(X))
    assert (y - expected).norm() < 0.1 * expected.norm()


class OwnDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.silu(x)


class Doubling(nn.SiLU):
    def __call__(self, x):
        return 2 * super().__call__(x)


def stores_an_attribute(m, x):
    m.last = x
    return m.gated(x)


def stores_a_global(m, x):
    global SEEN
    SEEN = [1]
    return m.gated(x)


def catches(m, x):
    try:
        x = x * x.shape[0]
    except Exception:
        return m.gated(x)
    return m.gated(x)


def imports(m, x):
    import random

    return m.gated(x, F.silu if random.random() < 2 else F.relu)


def writes_in_place(m, x):
    gate = alias = m.a(x)
    alias *= m.b(x)
    return m.c(F.silu(gate) * m.b(x))


def with_its_own_call():
    mlp = with_forward(PLAIN["a child"])
    mlp.act = Doubling()
    return mlp


LOOK_ALIKES = {
    "a sum": lambda m, x: m.c(F.silu(m.a(x)) + m.b(x)),
    "a limit": lambda m, x: m.c(F.silu(m.a(x).clamp(max=7)) * m.b(x)),
    "a factor": lambda m, x: m.gated(x) * 2,
    "one layer twice": lambda m, x: m.c(F.silu(m.a(x)) * m.a(x)),
    "detach": lambda m, x: m.c(F.silu(m.a(x)) * m.b(x.detach())),
    "a bias": lambda m, x: m.c(F.silu(F.linear(x, m.a.weight, m.b.weight[:, 0])) * m.b(x)),
    "its own derivative": lambda m, x: m.gated(x, OwnDerivative.apply),
    "an enum by identity": lambda m, x: m.gated(x, F.relu if m.kind is Kind.RELU else F.silu),
    "an enum by equality": lambda m, x: m.gated(x, F.relu if m.kind == Kind.RELU else F.silu),
    "an enum in a tuple": lambda m, x: m.gated(x, F.relu if m.kind in (Kind.RELU,) else F.silu),
    "an enum as text": lambda m, x: m.gated(x, F.relu if f"{m.kind}" == "Kind.RELU" else F.silu),
    "type": lambda m, x: m.gated(m.norm(x) if type(m.norm) is nn.LayerNorm else x),
    "isinstance": lambda m, x: m.gated(m.norm(x) if isinstance(m.norm, nn.LayerNorm) else x),
    "hasattr": lambda m, x: m.gated(x * m.scale if hasattr(m, "scale") else x),
    "the instance's dict": lambda m, x: m.gated(x * m.scale if "scale" in m.__dict__ else x),
    "grad mode": lambda m, x: m.gated(x, F.silu if torch.is_grad_enabled() else F.relu),
    "autocast": lambda m, x: m.gated(x, F.relu if torch.is_autocast_enabled("cpu") else F.silu),
    "an autocast inside": lambda m, x: m.c(F.silu(torch.autocast("cpu", enabled=False)(m.a)(x)) * m.b(x)),
    "a decorator": torch.no_grad()(lambda m, x: m.gated(x)),
    "random": lambda m, x: m.gated(x, F.silu if random.random() < 2 else F.relu),
    "a property": lambda m, x: m.gated(x, F.silu if m.is_lucky else F.relu),
    "a shape": lambda m, x: m.gated(x, F.gelu if x.shape[0] > 99 else F.silu),
    "a tensor's attribute": lambda m, x: m.gated(x, F.silu if x.grad_fn is None else F.relu),
    "a list's length": lambda m, x: m.gated(x, F.gelu if m.seen else F.silu),
    "appends to an attribute": lambda m, x: m.seen.append(x) or m.gated(x),
    "appends to a global": lambda m, x: SEEN.append(x) or m.gated(x),
    "appends to a default": lambda m, x, seen=SEEN: seen.append(x) or m.gated(x),
    "an unused call": lambda m, x: (F.silu(x.clone(), inplace=True), m.gated(x))[1],
    "an unused layer": lambda m, x: (m.a(x), m.gated(x))[1],
    **{each.__name__: each for each in (stores_an_attribute, stores_a_global, catches, imports, writes_in_place)},
}


@pytest.mark.parametrize("name", [*LOOK_ALIKES, "a child's own __call__"])
def test_a_look_alike_runs_its_own_forward(name):
    mlp = with_forward(LOOK_ALIKES[name]) if name in LOOK_ALIKES else with_its_own_call()
    SEEN.clear()
    assert path_of(enable(mlp)).startswith("FP8 GEMMs; not fused: its forward ")
    assert not (mlp.seen or SEEN or hasattr(mlp, "last"))
    assert torch.equal(mlp(X), type(mlp).forward(mlp, X))
    assert bool(mlp.seen or SEEN) == ("appends" in name or name == "stores_a_global")


def test_the_report_names_what_cannot_be_checked():
    assert path_of(enable(with_forward(LOOK_ALIKES["hasattr"]))).endswith("uses hasattr, which cannot be checked")


def test_an_attribute_that_was_missing_is_looked_for_again():
    mlp = with_forward(lambda m, x: m.gated(x if getattr(m, "scale", None) is None else x * m.scale))
    handle = enable(mlp)
    assert "not fused" not in path_of(handle)
    mlp.scale = 2.0
    assert "not fused" in path_of(handle) and torch.equal(mlp(X), type(mlp).forward(mlp, X))


class Configured(MLP):
    def forward(self, x):
        y = self.gated(x if self.mask is None else x * self.mask, F.relu if USES_RELU else self.act)
        return -y if self.config.negates else y


def other_code(self, x, activation=None):
    return self.c(self.a(x))


CHANGES = {
    "a buffer": lambda m: (m._buffers, "mask", X[0]),
    "a config": lambda m: (m.config, "negates", True),
    "a global": lambda m: (globals(), "USES_RELU", True),
    "a child's setting": lambda m: (m.act, "approximate", "tanh"),
    "a bias": lambda m: (m.c._parameters, "bias", nn.Parameter(X[0].clone())),
    "an activation": lambda m: (m._modules, "act", nn.ReLU()),
    "a layer": lambda m: (m._modules, "b", nn.Linear(64, 96, bias=False)),
    "a child's class": lambda m: (m.act, "__class__", nn.Tanh),
    "a child's forward": lambda m: (vars(m.act), "forward", torch.tanh),
    "another layer's forward": lambda m: (vars(m.a), "forward", m.b.forward),
    "an instance's method": lambda m: (vars(m), "gated", types.MethodType(other_code, m)),
    "a class's method": lambda m: (MLP, "gated", other_code),
    "a method's code": lambda m: (MLP.gated, "__code__", other_code.__code__),
    "a class's forward": lambda m: (Configured, "forward", other_code),
    "an activation's class": lambda m: (nn.GELU, "forward", lambda self, x: x),
    "nn.Linear": lambda m: (nn.Linear, "forward", lambda self, x: -F.linear(x, self.weight)),
    "torch's function": lambda m: (F, "gelu", lambda x, approximate: x.tanh()),
}


@contextlib.contextmanager
def changed(name, mlp):
    target, attribute, value = CHANGES[name](mlp)
    with pytest.MonkeyPatch.context() as patch:
        (patch.setitem if isinstance(target, dict) else patch.setattr)(target, attribute, value)
        yield


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_takes_effect(name):
    optimizer = enable(mlp := Configured())
    with changed(name, mlp):
        assert torch.equal(y := mlp(X), type(mlp).forward(mlp, X)) and "not fused" in path_of(optimizer)
        expected = copy.deepcopy(mlp)(X)
        assert (y - expected).norm() < 0.1 * expected.norm()
    assert is_fused(mlp(X))


@pytest.mark.parametrize("name", ["nn.Linear", "torch's function", "an activation's class"])
def test_an_earlier_change_of_torch_takes_effect(name):
    with changed(name, mlp := Configured()):
        expected = mlp(X)
        assert FUSED not in str(enable(mlp).report()) and (mlp(X) - expected).norm() < 0.1 * expected.norm()


def recording(graphs):
    torch.compiler.reset()
    return functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)


@pytest.mark.parametrize("name", ["a config", "a global", "a layer", "an activation", "an instance's method"])
def test_a_change_after_compiling_takes_effect(name):
    enable(mlp := Configured())
    compiled = recording([])(mlp)
    fused = compiled(X)
    with changed(name, mlp):
        assert torch.equal(compiled(X), mlp(X)) and not torch.equal(mlp(X), fused)


@pytest.mark.parametrize("name", ["a closure", "a child", "a partial"])
def test_blocks_that_differ_only_in_what_forward_does_not_read_share_a_graph(name):
    blocks, graphs = [*map(type(with_forward(PLAIN[name])), range(3))], []
    enable(nn.Sequential(*blocks))
    compile_block = recording(graphs)
    for mlp in blocks:
        assert is_fused(y := mlp(X)) and torch.equal(compile_block(mlp)(X), y)
    assert len(graphs) == 1


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("passes", ["H", "Fh", "Hf", "FH", "HFH"])
def test_a_recomputation_takes_the_path_of_its_own_forward_pass(passes, use_reentrant):
    """A pass is fused (F) or has a hook (H). In lower case it has no gradients. All come before any backward pass."""
    enable(mlp := Configured())
    inputs, outputs = [], []
    for kind in passes:
        is_hooked = kind in "Hh"
        with mlp.c.register_forward_hook(lambda *_: None) if is_hooked else contextlib.nullcontext():
            if kind.isupper():
                inputs.append([X.clone().requires_grad_() for _ in range(2)])
                outputs.append([checkpoint(mlp, inputs[-1][0], use_reentrant=use_reentrant), mlp(inputs[-1][1])])
            else:
                torch.no_grad()(mlp)(X)
    for (x, x_again), ys in zip(inputs, outputs, strict=True):
        sum(ys).sum().backward()
        assert torch.equal(x.grad, x_again.grad)
