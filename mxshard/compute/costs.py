"""What work costs an H100 SXM, in seconds. `compute="auto"` and the estimator both read it, and neither has a clock."""

from __future__ import annotations

import math

MEMORY = 2.8e12  # bytes a second
BF16_GEMM, FP8_GEMM, ATTENTION = 670e12, 1300e12, 400e12  # operations a second
# Bytes for an element of an FP8 operand: its cast in either pass, and its transposition for the weight's gradient.
CAST, TRANSPOSITION = 3, 2
SHIFT = 6  # bytes in a step, for an element of a weight

# Only the estimator reads these. Each card's GiB and the speed of its memory; their products are equally fast.
GPUS = {"H100": (80, MEMORY), "H200": (140, 1.41 * MEMORY)}
# Fitted to Qwen3's steps: the share of that speed at which activations move, and the host's time for both passes of an
# operator, of a fused layer, and of FSDP2's hooks.
ELEMENTWISE, HOST_FOR_A_CALL, HOST_FOR_A_FUSED_LAYER, HOST_FOR_A_GROUP = 0.72, 50e-6, 2.8e-3, 2.8e-3

# What "auto" expects FP8 to save for one token and one element of a weight, in a layer's three products.
_SAVED = 6 * (1 / BF16_GEMM - 1 / FP8_GEMM)
# The host's extra time for a node. A step may be bound by the host, so the GPU must save at least as much.
HOST_FOR_LINEAR, HOST_FOR_GATED = 120e-6, 200e-6
_SLOWER_ON_BLACKWELL = 8  # there the host's time is longer, and the products are shorter


def fewest_tokens(
    inputs: int, outputs: int, gemms: str | None, *, is_gated: bool = False, joined: int = 0
) -> int | None:
    """From how many tokens FP8 pays for a linear layer, or for a gated MLP that is `outputs` wide inside.

    `joined` counts the weights of a product in a fused decoder layer. There, Hopper's casts are part of passes that
    BF16 needs too, and one FP8 product takes the host no longer than a BF16 one for each of several weights.
    """
    elements = inputs * outputs * (3 if is_gated else 1)
    cast = 2 * inputs if is_gated else inputs + outputs  # a gated MLP's inner casts replace its own elementwise work
    saved = elements * _SAVED - cast * (TRANSPOSITION if joined and gemms == "fp8" else CAST + TRANSPOSITION) / MEMORY
    if gemms not in ("fp8", "mxfp8") or saved <= 0:
        return None
    host = (HOST_FOR_GATED if is_gated else HOST_FOR_LINEAR) * (_SLOWER_ON_BLACKWELL if gemms == "mxfp8" else 1)
    if joined > 1 and gemms == "fp8":
        host = 0
    return math.ceil((host + elements * SHIFT / MEMORY) / saved)
