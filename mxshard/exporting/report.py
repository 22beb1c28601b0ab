"""What an export holds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

_KINDS = {"fp8-block": "block FP8", "nvfp4": "NVFP4", "mxfp4": "MXFP4"}


@dataclass(frozen=True)
class ExportReport:
    """Print it for a summary. Weights go by their names in the model.

    Attributes:
        mxfp8: The weights that are stored quantized, in any format. `quantized` is the same.
        decoded: The reason for each cast weight that is stored as its decoded values, in BF16.
        uncast: The other parameters, and the buffers.
        total_bytes: The size of all entries.
        quantization_config: What `config.json` holds under that key.
        changed_values: How many elements of those weights differ from their MXFP8 values. Only "fp8-block" changes
            any, and its count is None until a stream has been read to its end.
    """

    mxfp8: tuple[str, ...]
    decoded: dict[str, str]
    uncast: tuple[str, ...]
    total_bytes: int
    quantization_config: dict[str, Any]
    format: str = "compressed-tensors"
    changed_values: int | None = 0

    @property
    def quantized(self) -> tuple[str, ...]:
        return self.mxfp8

    def notes(self) -> list[str]:
        """One line for each reason to store weights decoded."""
        examples = {reason: name for name, reason in reversed(self.decoded.items())}
        return [
            f"{count} stored decoded in BF16, such as {examples[reason]}: {reason}"
            for reason, count in Counter(self.decoded.values()).items()
        ]

    def findings(self) -> list[str]:
        """One line for each thing that was found in the values."""
        return [f"{self.changed_values:,} values differ from MXFP8's"] if self.changed_values else []

    def __str__(self) -> str:
        kind = _KINDS.get(self.format, "MXFP8")
        counts = f"{len(self.mxfp8)} weights as {kind}, {len(self.decoded)} decoded"
        counts += f", {len(self.uncast)} tensors not cast"
        return "\n  ".join([f"Export of {self.total_bytes:,} bytes: {counts}", *self.notes(), *self.findings()])
