"""The launches of a step. Their table is uploaded each time, since gradients are new tensors at each step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.ranges import ceil_div, offsets_of
from mxshard.formats.recipe import SQUARE
from mxshard.kernels import adamw_many
from mxshard.kernels.adamw_many import CHUNK, FIELDS, FIRST_PROGRAM, GRADIENT, LENGTH, PARAMETER, STEP
from mxshard.kernels.launcher import DTYPES, format_of, launch
from mxshard.optim.planning import Step, Variant
from mxshard.optim.reference import Options
from mxshard.runtime.dispatch import CAPTURED_TOO_EARLY, is_capturing

_SPARES = 16
_REGISTERS = 96  # all that BF16 in 8 bits needs. ptxas would take 128, and leave room for fewer loads in flight.


class Uploads:
    """A graph copies its table at each replay, from pinned memory that must last and cannot be made in a capture."""

    def __init__(self) -> None:
        self._spares: list[Tensor] = []
        self._captured: list[Tensor] = []

    def __call__(self, values: np.ndarray, device: torch.device) -> Tensor:
        table = torch.from_numpy(values)
        if device.type != "cuda":
            return table
        has_room = bool(self._spares) and len(self._spares[-1]) >= len(table)
        if is_capturing():
            if not has_room:
                raise RuntimeError(CAPTURED_TOO_EARLY)
            self._captured.append(self._spares.pop()[: len(table)].copy_(table))
            return self._captured[-1].to(device, non_blocking=True)
        if not has_room or len(self._spares) < _SPARES:
            length = max([len(table), *map(len, self._spares)])
            self._spares = list(torch.empty(_SPARES, length, dtype=torch.int64, device="cpu", pin_memory=True))
        return table.pin_memory().to(device, non_blocking=True)


def launch_batch(step: Step, variant: Variant, options: Sequence[Options], upload: Uploads) -> None:
    """`options` are those of every group."""
    numbers, _, rows = step.batches[variant]
    values = [value for each in options for value in each]
    on_gpus = {at: value for at, value in enumerate(values) if isinstance(value, Tensor) and value.is_cuda}
    table = np.zeros(len(rows) * FIELDS.value + len(values), dtype=np.int64)
    table[-len(values) :].view(np.float64)[:] = [0 if at in on_gpus else float(each) for at, each in enumerate(values)]
    fields = table[: -len(values)].reshape(len(rows), -1)
    fields[:, PARAMETER.value] = [step.contiguous[number].data_ptr() for number in numbers]
    fields[:, GRADIENT.value] = [step.grads[number].data_ptr() for number in numbers]
    fields[:, STEP.value : FIRST_PROGRAM.value] = rows
    counts = ceil_div(fields[:, LENGTH.value], CHUNK.value)
    fields[:, FIRST_PROGRAM.value] = offsets_of(counts)

    device = variant.device
    programs = int(counts.sum())
    uploaded = upload(table, device)
    uploaded_options = uploaded[-len(values) :].view(torch.float64)
    for at, value in on_gpus.items():
        uploaded_options[at].copy_(value.reshape(()))
    work = torch.empty(programs + 1, dtype=torch.int32, device=device)
    launch(adamw_many.begin_step_kernel, (len(rows),), device, uploaded, uploaded_options, work, warps=1, fuses=False)
    format = format_of(SQUARE, device)
    is_narrow = variant.kind == "8bit" and variant.dtype == variant.gradient_dtype == torch.bfloat16
    launch(
        adamw_many.adamw_many_kernel,
        (programs,),
        device,
        uploaded,
        work,
        fuses=False,
        registers=_REGISTERS if format.native and is_narrow else None,
        DTYPE=DTYPES[variant.dtype],
        GRADIENT_DTYPE=DTYPES[variant.gradient_dtype],
        PACKED=variant.kind == "8bit",
        FORMAT=format,
    )
