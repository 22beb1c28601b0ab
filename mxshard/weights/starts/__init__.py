"""Masters that were loaded from fewer bits, and so lie at special places in their rounding intervals.

A 16-bit value may be a tie between two codes, and the smallest update would flip it by a whole step. A value that was
quantized before is in the middle of its interval, and small updates never flip it. So before its first update, a
master's ties are moved, or its quantized values are spread over their intervals. Its cast keeps its bytes.

Each rank does this alone, to its own part. A prepared master no longer looks loaded, so a resumed run needs no record.
"""
