"""Records the collectives that really reach torch.distributed."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Call(NamedTuple):
    kind: str  # allreduce, allgather, reduce_scatter, ...
    dtype: torch.dtype
    nbytes: int  # of the output


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            name, outputs = func.__name__.replace("all_", "all"), tree_leaves(args[0])
            kind = next((k for k in ("allreduce", "allgather", "reduce_scatter") if k in name), name)
            self.calls.append(Call(kind, outputs[0].dtype, sum(tensor.nbytes for tensor in outputs)))
        return func(*args, **(kwargs or {}))

    def of(self, kind):
        return [call for call in self.calls if call.kind == kind]
