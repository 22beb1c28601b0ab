import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import mxshard as mx
from mxshard.policy.checkpoint_selection import choose_tensors
from mxshard.policy.selection import choose, weights_of


def module(**parts):
    holder = nn.Module()
    for name, part in parts.items():
        setattr(holder, name, part)
    return holder


def linear():
    return nn.Linear(32, 32, bias=False)


def test_the_default_choice():
    dense = module(
        gate=linear(), output=linear(), norm=nn.LayerNorm((32, 32), bias=False), conv=nn.Conv2d(32, 32, 3, bias=False)
    )
    sparse = module(
        gate=linear(), experts=nn.Parameter(torch.ones(2, 32, 32)), expert_bias=nn.Parameter(torch.ones(32, 32))
    )
    model = module(
        tokens=nn.Embedding(32, 32),
        tied=linear(),
        patch_embedding=linear(),
        layers=nn.ModuleList([dense, sparse]),
        classifier=nn.Sequential(linear()),
    )
    model.tied.weight = model.tokens.weight
    assert choose(model, weights_of(model), None) == {
        "tokens.weight": "embedding",
        "patch_embedding.weight": "embedding",
        "layers.0.norm.weight": "norm",
        "layers.0.conv.weight": "tiny matrices: a side is under 32",
        "layers.1.expert_bias": "bias",
        "layers.1.gate.weight": "router gate",
        "classifier.0.weight": "output head",
    }


def model_of(shapes):
    """Modules with no telling class, so that only names, shapes and dtypes can decide."""
    root = nn.Module()
    for name, shape in shapes.items():
        *path, leaf = name.split(".")
        holder = root
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, nn.Module())
            holder = getattr(holder, part)
        holder.register_parameter(leaf, nn.Parameter(torch.ones(shape)))
    return root


KEPT_NAMES = {
    "embedding": ["model.shared.weight", "transformer.wte.weight", "tok_emb.weight", "embed_tokens.0.weight"],
    "output head": [
        *("head.weight", "output.weight", "classifier.weight", "score.weight", "lm_heads.0.weight"),
        *("models.1.lm_head.weight", "members.0.output.weight", "layers.0.head_lm_head.weight"),
    ],
    "router gate": [
        *("layers.0.moe.gate.wg.weight", "layers.0.mlp.shared_expert_gate.weight", "layers.0.router.layer.weight"),
        *("layers.1.mlp.gate.weight", "layers.2.mlp.gate.base_layer.weight"),
    ],
    "bias": ["layers.0.attention.relative_attention_bias.weight"],
    "state-space decay": ["layers.0.mixer.A_log"],
    "norm": ["layers.0.q_norm.weight", "layers.0.ln_1.weight"],
    "LoRA adapter": ["layers.0.q.lora_A.default.weight", "layers.0.q.lora_B.weight", "layers.0.k.lora_a"],
}
CAST_NAMES = [
    *("layers.3.mlp.gate.weight", "layers.3.mlp.up.weight", "layers.0.mlp.shared_expert.gate_proj.weight"),
    *("layers.1.mlp.experts.0.gate.weight", "layers.1.mlp.experts.0.up.weight", "layers.2.mlp.experts.down"),
    *("layers.0.q.base_layer.weight", "layers.0.attention.output.dense.weight", "layers.0.norm1.linear.weight"),
    *("layers.0.heads.0.key.weight", "lora_model.layers.0.up.weight", "layers.0.conv1d_as_in_gpt2.weight"),
]


def test_a_model_and_its_checkpoint_get_the_same_choice():
    expected = {name: reason for reason, names in KEPT_NAMES.items() for name in names}
    expected |= {"members.0.tok_embeddings.weight": "embedding"}
    shapes = dict.fromkeys([*expected, *CAST_NAMES], (64, 64))
    shapes |= {"pointwise.weight": (64, 64, 1, 1), "pos_conv.weight": (64, 32, 128)}
    expected |= {"pointwise.weight": "tiny matrices: a side is under 32", "pos_conv.weight": "convolution"}
    model = model_of(shapes)
    assert choose(model, weights_of(model), None) == expected
    choice = choose_tensors(model.state_dict(), None, [])
    assert choice.kept == expected and choice.cast.keys() == set(CAST_NAMES)


def test_a_router_is_kept_in_a_checkpoint_without_its_experts():
    tensors = {name: torch.ones(64, 64) for name in ("gate.wg.weight", "layers.0.mlp.gate.weight", "layers.0.q.weight")}
    assert list(choose_tensors(tensors, None, []).cast) == ["layers.0.q.weight"]


def test_modules_tell_what_names_cannot():
    member = module(body=linear(), last=linear(), wo=linear(), two=linear())
    member.get_output_embeddings, member._keep_in_fp32_modules = lambda: member.last, ["wo"]
    model = module(
        members=nn.ModuleList([member]),
        tokens=weight_norm(nn.Embedding(32, 32)),
        patches=nn.Conv2d(3, 8, 32, bias=False),
        shared=linear(),
        wo=linear(),
    )
    assert choose(model, weights_of(model), None) == {
        "members.0.last.weight": "output head",
        "members.0.wo.weight": "transformers keeps it in FP32",
        "tokens.parametrizations.weight.original0": "embedding",
        "tokens.parametrizations.weight.original1": "embedding",
        "patches.weight": "convolution",
    }


@pytest.fixture
def layered():
    model = module(layers=nn.ModuleList(module(up=linear(), down=linear()) for _ in range(11)), lm_head=linear())
    model.layers[2].down.weight = model.layers[0].up.weight
    model.layers[3] = module(_orig_mod=model.layers[3])
    return model


@pytest.mark.parametrize(
    ("exclude", "names"),
    [
        (["layers.1"], ["layers.1.up.weight", "layers.1.down.weight"]),
        ("layers.1.up.weight", ["layers.1.up.weight"]),
        (("*.[45].up", "layers.10.d*"), ["layers.4.up.weight", "layers.5.up.weight", "layers.10.down.weight"]),
        (["layers.2.down"], ["layers.0.up.weight"]),
        (["layers.3.up", "layers.3._orig_mod.down"], ["layers.3.up.weight", "layers.3.down.weight"]),
    ],
)
def test_exclude_adds_to_the_choice(layered, exclude, names):
    excluded = dict.fromkeys(names, "excluded")
    assert choose(layered, weights_of(layered), None, exclude) == excluded | {"lm_head.weight": "output head"}
    assert choose(layered, weights_of(layered), lambda name, param: True, exclude) == excluded


def test_exclude_may_name_a_weight_that_is_not_on_offer(layered):
    assert choose(layered, weights_of(layered)[:2], None, ["lm_head"]) == {}


@pytest.mark.parametrize(
    ("exclude", "error", "message"),
    [
        (["layers.1", "layers.11"], ValueError, "exclude has 'layers.11', which matches no weight"),
        (["up"], ValueError, r"write '\*.up'"),
        ("", ValueError, "exclude has ''"),
        (["*"], ValueError, "no weight is selected.*Exclude less"),
        (None, TypeError, "exclude must be a list of globs"),
        (lambda name, param: True, TypeError, "exclude must be a list of globs"),
        ([nn.Identity()], TypeError, "exclude must hold names or globs as strings"),
    ],
)
def test_a_bad_exclude_is_refused(layered, exclude, error, message):
    with pytest.raises(error, match=message):
        choose(layered, weights_of(layered), None, exclude)


def test_the_report_merges_layers():
    report = mx.Report({"layers.0.up": (4, 8), "layers.1.up": (4, 8)}, {"norm.weight": "norm"}, 1001, 2000, 3)
    assert str(report).splitlines() == [
        "Cast to MXFP8: 2",
        "  layers.*.up (2)  4×8",
        "Left as they are: 1",
        "  norm.weight  norm",
        "All-gather of the cast weights, each step: 1,001 bytes against 2,000 in BF16 (0.500). Seam exchange: 3 bytes.",
    ]


@pytest.mark.parametrize(("sent", "words"), [(4000, "4,000 bytes, uncast."), (1000, "1,000 bytes against 4,000.")])
def test_the_report_says_whether_gradients_are_cast(sent, words):
    report = mx.Report({"up": (4, 8)}, {}, 1000, 2000, 0, gradient_bytes=sent, plain_gradient_bytes=4000)
    assert f"{words} With the all-gather, that is {(1000 + sent) / 6000:.3f} of" in str(report)
