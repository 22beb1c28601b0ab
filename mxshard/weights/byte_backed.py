"""What all tensors share that hold MXFP8 bytes and stand for the decoded values."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mxshard.runtime.dispatch import is_traced

aten = torch.ops.aten

READ_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


class ByteBacked(Tensor):
    """It cannot be written to. Copies and pickles are plain, so that they can, and load without mxshard.

    Attributes:
        codes, scales: The FP8 and E8M0 bytes.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def decoded(self) -> Tensor:
        """A plain copy, with no gradient."""
        raise NotImplementedError

    @staticmethod
    def refuse_write(what: str) -> NoReturn:
        raise NotImplementedError

    @classmethod
    def check_not_written(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        if any(isinstance(leaf, cls) for leaf in tree_leaves(written)):
            cls.refuse_write(str(func))

    def __setitem__(self, *_: Any) -> NoReturn:
        self.refuse_write("an assignment to elements")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        self.refuse_write("an assignment to .data")

    def share_memory_(self) -> NoReturn:
        self.refuse_write("share_memory_()")

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.decoded().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain_copy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_traced(self.codes):  # the compiler is making a cache key, which would not cover this class's code
            from torch._inductor.codecache import BypassFxGraphCache

            raise BypassFxGraphCache(f"a {type(self).__name__} is among the inputs")
        return self._plain_copy().__reduce_ex__(protocol)

    def _plain_copy(self) -> Tensor:
        return nn.Parameter(self.decoded(), self.requires_grad) if isinstance(self, nn.Parameter) else self.decoded()
