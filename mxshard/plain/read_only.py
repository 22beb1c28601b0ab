"""The cast that a running module reads is a copy, so a write to it, or to a view of it, would be lost. It is refused.

The code that reads the weight      A write is found
is torch's or mxshard's             never; they make none, and pay nothing
looks as if it may write            at once, by a subclass
is any other                        at the next read, since a compiled function fails if it is passed a subclass
is being compiled                   in its graph
"""

from __future__ import annotations

import dis
import functools
import os
import re
from types import CodeType
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

Reader = Literal["trusted", "suspected", "other"]

_TRUSTED = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_NAMES_OF_WRITES = re.compile(r"data|.*[^_]_")
_WRITES_WITHOUT_A_VERSION = re.compile(r"_foreach_\w+_")  # while they are traced


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a forward pass writes to a weight that mxshard casts, and only its cast would change. Write to it outside "
        "the pass or through parameters(), or leave the layer out with exclude."
    )


@functools.lru_cache(1024)
def kind_of_reader(code: CodeType) -> Reader:
    if code.co_filename.startswith(_TRUSTED) and "max_norm" not in code.co_names:  # an embedding's is a write
        return "trusted"
    stores_elements = any(each.opname in ("STORE_SUBSCR", "STORE_SLICE") for each in dis.get_instructions(code))
    return "suspected" if stores_elements or any(map(_NAMES_OF_WRITES.fullmatch, code.co_names)) else "other"


class WriteGuard:
    """For the casts of one weight."""

    def __init__(self) -> None:
        self._counter: Tensor | None = None  # it shares the version of the last cast, and none of its memory
        self._version = 0

    def __call__(self, cast: Tensor, reader: Reader) -> Tensor:
        counter, self._counter = self._counter, None
        if counter is not None and counter._version != self._version:
            _refuse()
        with torch.inference_mode(False):
            if cast.is_inference():  # which has no version
                cast = cast.new_empty(0).set_(cast.untyped_storage(), cast.storage_offset(), cast.shape, cast.stride())
            if reader == "suspected":
                cast.__class__ = _ReadOnly
            else:
                self._counter, self._version = cast.detach(), cast._version
                self._counter.data = cast.new_empty(0)
        return cast


def _is_alias(value: Any, tensor: Tensor) -> bool:
    is_stored = isinstance(value, Tensor) and torch._C._has_storage(value)
    return is_stored and torch._C._is_alias_of(value, tensor)  # type: ignore[attr-defined]


class _ReadOnly(Tensor):
    """Its views are read-only too. Any other result is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        casts = [each for each in _flattened((*args, *kwargs.values())) if isinstance(each, cls)]
        with torch._C.DisableTorchFunctionSubclass():
            versions = [cast._version for cast in casts]
            result = func(*args, **kwargs)
            if versions != [cast._version for cast in casts]:
                _refuse()
            for each in _flattened([result]):
                if type(each) is Tensor and any(_is_alias(each, cast) for cast in casts):
                    each.__class__ = cls
        return result

    data: Any = property(Tensor.detach, _refuse)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def _flattened(values: Any) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, (list, tuple)) else [value])]


def read_only_when_compiled(cast: Tensor) -> Tensor:
    """It adds nothing to the graph, which is searched for a write once it has been traced."""
    from torch._dynamo.comptime import comptime

    comptime(_search_the_finished_graph)
    return cast


def _search_the_finished_graph(context: Any) -> None:
    cast = context.get_local("cast")
    node, fake = cast.as_proxy().node, cast.as_fake()
    tracer = frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer.output.add_graph_finalizer(functools.partial(_refuse_writes, node, fake, fake._version))
    while frame is not None:  # an assignment to `.data` breaks the graph, and so is in none
        reading = frame.instructions[frame.instruction_pointer - 1 : frame.instruction_pointer + 1]
        if [(each.opname, each.argval == "data") for each in reading] == [("LOAD_ATTR", False), ("STORE_ATTR", True)]:
            _refuse()
        frame = getattr(frame, "parent", None)


def _refuse_writes(node: fx.Node, cast: Tensor, version: int, module: fx.GraphModule) -> None:
    aliases = [each for each in tree_leaves(node.meta.get("example_value")) if _is_alias(each, cast)]
    is_written = any(alias._version > version for alias in aliases)
    for user in node.users if aliases else ():
        if _WRITES_WITHOUT_A_VERSION.fullmatch(getattr(user.target, "__name__", "")):
            is_written |= node in tree_leaves(user.args[0])
        _refuse_writes(user, cast, version, module)
    if is_written:
        _refuse()
