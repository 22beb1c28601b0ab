import torch
from torch import nn

import mxshard as mx
from mxshard.training.selection import choose, weights_of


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


def test_the_report_merges_layers():
    report = mx.Report({"layers.0.up": (4, 8), "layers.1.up": (4, 8)}, {"norm.weight": "norm"}, 1001, 2000, 3)
    assert str(report).splitlines() == [
        "Cast to MXFP8: 2",
        "  layers.*.up (2)  4×8",
        "Left as they are: 1",
        "  norm.weight  norm",
        "All-gather of the cast weights, each step: 1,001 bytes against 2,000 in BF16 (0.500). Seam exchange: 3 bytes.",
    ]
