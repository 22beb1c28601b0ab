"""Checksums, against a sum in Python's integers."""

import random

import pytest
import torch

from mxshard.runtime.guard import Guard, checksums


def expected(tensor):
    words, total = tensor.contiguous().view(-1).view(torch.int16).tolist(), 0
    for index, word in enumerate(words):
        chunk, place = divmod(index, 8192)
        total += word * (place * 0x3779B1 | 1) * (chunk * 0x3779B1 | 1)
    return (total + 2**31) % 2**32 - 2**31


@pytest.mark.parametrize("offset", [0, 1])
def test_checksums_read_every_word_and_no_other(device, offset):
    memory = torch.randn(40_000, generator=torch.Generator().manual_seed(0)).to(device)
    tensors = [memory[offset:][:length] for length in (1, 0, 4096, 8195)]
    tensors += [memory.bfloat16()[offset:][:20_000], memory[:600].view(20, 30).T]
    assert checksums(tensors).tolist() == list(map(expected, tensors))


@pytest.mark.parametrize("seed", range(3))
def test_a_write_to_any_element_is_noticed(device, seed):
    draw = random.Random(seed)
    tensors = [
        torch.ones(draw.randint(1, 20_000), dtype=dtype, device=device) for dtype in (torch.bfloat16, torch.float32)
    ]
    for tensor in tensors:
        guard = Guard(tensors, values=True)
        tensor.data[draw.randrange(len(tensor))] = draw.choice([0.0, -1.0, 1 + 2**-7])
        assert guard.values_differ(tensors).tolist() == [each is tensor for each in tensors]
        assert not guard.were_touched(tensors)
