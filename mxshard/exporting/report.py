"""What an export holds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ExportReport:
    """Print it for a summary. Weights go by their names in the model.

    Attributes:
        mxfp8: The weights that are stored as MXFP8.
        decoded: The reason for each cast weight that is stored as its decoded values, in BF16.
        uncast: The other parameters, and the buffers.
        total_bytes: The size of all entries.
        quantization_config: What `config.json` holds under that key.
    """

    mxfp8: tuple[str, ...]
    decoded: dict[str, str]
    uncast: tuple[str, ...]
    total_bytes: int
    quantization_config: dict[str, Any]

    def notes(self) -> list[str]:
        """One line for each reason to store weights decoded."""
        examples = {reason: name for name, reason in reversed(self.decoded.items())}
        return [
            f"{count} stored decoded in BF16, such as {examples[reason]}: {reason}"
            for reason, count in Counter(self.decoded.values()).items()
        ]

    def __str__(self) -> str:
        counts = f"{len(self.mxfp8)} weights as MXFP8, {len(self.decoded)} decoded, {len(self.uncast)} tensors not cast"
        return "\n  ".join([f"Export of {self.total_bytes:,} bytes: {counts}", *self.notes()])
