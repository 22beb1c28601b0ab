"""What an integration casts, and what that saves."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Report:
    """Print it for a table.

    Attributes:
        cast: The shape of each weight that is cast, by name.
        skipped: The reason for each parameter that is not.
        mxfp8_bytes: What one rank's all-gathers deliver in a step, for the weights that are cast, in any format.
        bf16_bytes: What they would deliver for the same weights in BF16.
        exchange_bytes: The all-reduces of seam scales in a step.
        notes: Anything in the set-up that cancels the saving.
        fp8: Under `compute="fp8"` or `"auto"`, the cast weights that are multiplied on FP8 tensor cores.
        decoded: Under those, the reason for each cast weight that is decoded all the same.
        frozen: Unless `frozen` is "masters", the cast weights of which only the bytes are kept.
        gradient_bytes: The input of one rank's reduce-scatters in a step, for the weights that are cast.
        plain_gradient_bytes: What that would be without `gradients="mxfp8"`.
        replica_bytes: Under HSDP, the input of the replicas' all-reduces for those weights, which is not cast.
        paths: For each of `fp8`, how it is multiplied now, and from how many tokens under `compute="auto"`.
        node_size: Under `gradients="mxfp8"`, how many ranks of a shard group were taken to share a node; otherwise 0.
        formats: For each cast weight that is not MXFP8: "NVFP4", "MXFP4" or "block FP8".
        loss: Under `compute="fp8"` or `"auto"`, whether a transformers model's loss is "fused", or why it is not.
        layers: Likewise for each decoder layer, as of its last call.
    """

    cast: dict[str, tuple[int, ...]]
    skipped: dict[str, str]
    mxfp8_bytes: int
    bf16_bytes: int
    exchange_bytes: int
    notes: tuple[str, ...] = ()
    fp8: tuple[str, ...] = ()
    decoded: dict[str, str] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    gradient_bytes: int = 0
    plain_gradient_bytes: int = 0
    replica_bytes: int = 0
    node_size: int = 0
    paths: dict[str, str] = field(default_factory=dict)
    formats: dict[str, str] = field(default_factory=dict)
    loss: str = ""
    layers: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"decoded": {}, "paths": {}, "formats": {}, "layers": {}} | state)  # old pickles lack these

    def __str__(self) -> str:
        counts = Counter(self.formats.get(name, "MXFP8") for name in self.cast) or {"MXFP8": 0}
        lines = ["Cast " + ", and ".join(f"to {format}: {count}" for format, count in counts.items())]
        uses = {name: f"  {self.paths.get(name, 'FP8 GEMMs')}" for name in self.fp8} | {
            name: f"  decoded: {why}" for name, why in self.decoded.items()
        }
        uses |= {name: "  held as bytes" + uses.get(name, "") for name in self.frozen}
        lines += _rows({name: "×".join(map(str, shape)) + uses.get(name, "") for name, shape in self.cast.items()})
        lines += [f"Left as they are: {len(self.skipped)}", *_rows(self.skipped)]
        if self.layers:
            lines += [f"Decoder layers: {len(self.layers)}", *_rows(self.layers)]
        if self.loss:
            lines.append(f"Loss: {self.loss}.")
        if self.bf16_bytes:
            lines.append(
                f"All-gather of the cast weights, each step: {self.mxfp8_bytes:,} bytes against {self.bf16_bytes:,} in "
                f"BF16 ({self.mxfp8_bytes / self.bf16_bytes:.3f}). Seam exchange: {self.exchange_bytes:,} bytes."
            )
        elif self.cast:
            lines.append("A step sends none of the cast weights to another rank, so no bytes are saved.")
        if self.plain_gradient_bytes:
            ours, plain = self.mxfp8_bytes + self.gradient_bytes, self.bf16_bytes + self.plain_gradient_bytes
            is_uncast = self.gradient_bytes == self.plain_gradient_bytes
            against = ", uncast" if is_uncast else f" against {self.plain_gradient_bytes:,}"
            nodes = f" Ranks that share a node: {self.node_size}." if self.node_size else ""
            lines.append(
                f"Gradients of the cast weights, each step: {self.gradient_bytes:,} bytes{against}. With the "
                f"all-gather, that is {ours / plain:.3f} of the bytes without mxshard.{nodes}"
            )
        if self.replica_bytes:
            lines.append(f"The replicas also all-reduce {self.replica_bytes:,} bytes of those gradients, uncast.")
        return "\n".join([*lines, *self.notes])


def _rows(details: dict[str, str]) -> list[str]:
    """One row for all the weights that differ only in their layer number."""
    keys = {name: (re.sub(r"\b\d+\b", "*", name), detail) for name, detail in details.items()}
    counts = Counter(keys.values())
    rows = {f"{key[0]} ({counts[key]})" if counts[key] > 1 else name: key[1] for name, key in keys.items()}
    width = max(map(len, rows), default=0)
    return [f"  {label:{width}}  {detail}" for label, detail in rows.items()]
