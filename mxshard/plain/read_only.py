"""The cast that a running module reads is a copy, so a write to it, or to a view of it, would be lost. It is refused.

The code that reads the weight      A write is found
is torch's or mxshard's             never; they make none, and pay nothing
looks as if it may write            at once, by a subclass; one through a pointer as for any other code
is any other                        when its call ends, as in `guarded.py`; the next read or step then raises
is being compiled                   in its graph; a function that lets the cast out of its graph is not compiled
"""

from __future__ import annotations

import dis
import functools
import os
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

Reader = Literal["trusted", "suspected", "other"]

_TRUSTED = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_NAMES_OF_WRITES = re.compile(r"data|.*[^_]_")
_WRITES_WITHOUT_A_VERSION = re.compile(r"_foreach_\w+_")  # while they are traced


def refuse_the_write(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a forward pass writes to a weight that mxshard casts, and only its cast would change. Write to it outside "
        "the pass or through parameters(), or leave the layer out with exclude."
    )


@functools.lru_cache(1024)
def kind_of_reader(code: CodeType, may_be_compiled: bool) -> Reader:
    if code.co_filename.startswith(_TRUSTED) and "max_norm" not in code.co_names:  # an embedding's is a write
        return "trusted"
    stores_elements = any(each.opname in ("STORE_SUBSCR", "STORE_SLICE") for each in dis.get_instructions(code))
    may_write = stores_elements or any(map(_NAMES_OF_WRITES.fullmatch, code.co_names))
    return "suspected" if may_write and not may_be_compiled else "other"  # compiled code fails on a subclass


def read_only(cast: Tensor) -> Tensor:
    if cast.is_inference():  # which has no version
        with torch.inference_mode(False):
            cast = cast.new_empty(0).set_(cast.untyped_storage(), cast.storage_offset(), cast.shape, cast.stride())
    cast.__class__ = _ReadOnly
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
                refuse_the_write()
            for each in _flattened([result]):
                if type(each) is Tensor and any(_is_alias(each, cast) for cast in casts):
                    each.__class__ = cls
        return result

    data: Any = property(Tensor.detach, refuse_the_write)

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
            refuse_the_write()
        frame = getattr(frame, "parent", None)


def _aliases_from(node: fx.Node, cast: Tensor) -> Iterator[tuple[fx.Node, Tensor]]:
    """The cast and its views, each with the node that gives it."""
    aliases = [each for each in tree_leaves(node.meta.get("example_value")) if _is_alias(each, cast)]
    yield from ((node, alias) for alias in aliases)
    for user in node.users if aliases else ():
        yield from _aliases_from(user, cast)


def _refuse_writes(read: fx.Node, cast: Tensor, version: int, module: fx.GraphModule) -> None:
    aliases = list(_aliases_from(read, cast))
    uses = [(node, user) for node, _ in aliases for user in node.users]
    if any(alias._version > version for _, alias in aliases):
        refuse_the_write()
    for node, user in uses:
        is_a_write = _WRITES_WITHOUT_A_VERSION.fullmatch(getattr(user.target, "__name__", ""))
        if is_a_write and node in tree_leaves(user.args[0]):
            refuse_the_write()
    if any(user.op == "output" and user.graph is module.graph for _, user in uses):
        raise torch._dynamo.exc.SkipFrame("a weight that mxshard casts outlives the graph that reads it")
