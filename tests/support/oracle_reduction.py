"""The MXFP8 reduce-scatter from its definition, for all ranks at once."""

import numpy as np
import oracle
import torch

import mxshard as mx


def as_sent(part, lengths=None):
    """A part after its cast and decoding. `lengths` are those of its parameters."""
    pieces = [piece for piece in part.cpu().split(lengths or max(len(part), 1)) if len(piece)]
    decoded = [oracle.round_trip(piece[None], "rowwise", mx.Recipe(), torch.float32)[0] for piece in pieces]
    return oracle.values(torch.cat([torch.zeros(0), *decoded]))


@np.errstate(all="ignore")
def summed(parts, own, lengths=None):
    total = np.zeros(len(parts[own]), np.float32)
    for index, part in enumerate(parts):
        total += oracle.values(part) if index == own else as_sent(part, lengths)
    return torch.from_numpy(total)


@np.errstate(all="ignore")
def reduced(parts, owner, node_size=1, lengths=None, factor=1, divisor=1):
    """What `owner` gets, in FP32, from each rank's part for it."""
    node, place = divmod(owner, node_size)
    if 1 < node_size < len(parts):
        nodes = [summed(parts[first : first + node_size], place, lengths) for first in range(0, len(parts), node_size)]
        total = summed(nodes, node, lengths)
    else:
        total = summed(parts, owner, lengths)
    return torch.from_numpy(total.numpy() * np.float32(factor) / np.float32(divisor))
