"""Reads a module's method as one expression, with every fact that the expression rests on.

The method's bytecode may only compute: it cannot store outside its locals, import, catch or enter a context. It runs
with no builtins but `getattr`, and with a symbol in place of each argument, global and closure variable. So all that it
can learn is an attribute of a symbol, which is noted as a `Fact`. All that it can call is one of `OPERATIONS`, Python
code that is read in the same way, or what is noted as a "call". While the facts hold, the method computes the
expression and does nothing else.
"""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxshard.compute.expressions import OPERATIONS, Expression, parts_of
from mxshard.compute.wrappers import wrapped_by

_PURE_INSTRUCTIONS = re.compile(
    r"RESUME|NOP|NOT_TAKEN|EXTENDED_ARG|PUSH_NULL|POP_TOP|COPY|COPY_FREE_VARS|SWAP|DUP_TOP|ROT_\w+|RETURN_(VALUE|CONST)"
    r"|LOAD_(CONST|SMALL_INT|DEREF|GLOBAL|ATTR|METHOD)|(LOAD|STORE|DELETE)_FAST\w*|UNPACK_SEQUENCE|DICT_MERGE"
    r"|PRECALL|KW_NAMES|CALL(_KW|_METHOD|_FUNCTION\w*)?|(BINARY|UNARY|JUMP|POP_JUMP)_\w+|(COMPARE|CONTAINS)_OP|TO_BOOL"
    r"|BUILD_(TUPLE|LIST|SLICE|MAP|CONST_KEY_MAP)|MAP_ADD|LIST_\w+|CALL_INTRINSIC_1"
)
_SETTINGS = bool, int, float, str, type(None), torch.dtype
_CODE = FunctionType, BuiltinFunctionType, ModuleType, type  # which all instances share
_MISSING = object()
_MAY_BE_UNUSED = "input", "argument", "object", "part", "shape", "dtype", "getitem"
INPUT = Expression(["input"])


class Fact(NamedTuple):
    """`test(getattr(owner, name), expected)`. An integer owner n is the module if 0, or else the nth fact's value."""

    owner: Any
    name: str
    expected: Any
    test: Callable[[Any, Any], bool]


def _is_equal(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and value == expected


def _is_same_method(value: Any, expected: MethodType) -> bool:
    if torch.compiler.is_compiling():
        return isinstance(value, MethodType) and value.__func__ is expected.__func__
    return expected == value


def _is_counterpart(value: Any, expected: Any) -> bool:
    """A compiler's guard on the identity of what each block has of its own would compile every block anew."""
    return torch.compiler.is_compiling() and type(value) is type(expected)


class Unreadable(Exception):
    """Its argument is what the code uses."""


class _Symbol:
    """Its own attributes have names that the code being read may not use."""

    def __bool__(self, *_: Any) -> NoReturn:
        raise Unreadable("the value of a tensor or an object")

    __eq__ = __repr__ = __iter__ = __imul__ = __iadd__ = __bool__  # which Python would answer without the real object


class _Object(_Symbol):
    """`place` is its `Fact.owner`, and `path` the attribute names that lead to it from the module."""

    def __init__(self, reading: Reading, real: Any, place: Any, path: tuple[str, ...]) -> None:
        self.__reading__ = reading
        self.__origin__ = real, place, path

    def __getattr__(self, name: str) -> Any:
        return self.__reading__.attribute(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__reading__.call(self, args, kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: operands[0].__reading__.operation(name, *operands)


class _Tensor(_Symbol):
    """It also stands for a size, for an argument, and for the result of a call that is not followed."""

    def __init__(self, reading: Reading, expression: Expression) -> None:
        self.__reading__ = reading
        self.__expression__ = expression
        if expression[0] not in _MAY_BE_UNUSED:
            reading.results.append(expression)

    def __getattr__(self, name: str) -> Any:
        reading, expression = self.__reading__, self.__expression__
        if name == "shape" and expression is INPUT:  # [sequences, length, width], which the caller checks
            return tuple(reading.operation("shape", self)[dim] for dim in range(3))
        if name in ("shape", "dtype"):
            return reading.operation(name, self)
        if name == "size":
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        if name == "update" and expression[0] == "argument":  # of a cache
            return reading.operation("attribute", self, name)
        if name not in OPERATIONS or not hasattr(Tensor, name):
            raise Unreadable(f"a tensor's {name}")
        return lambda *args, **kwargs: reading.operation(name, self, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__reading__.unfollowed(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.__expression__[0] not in ("argument", "call"):
            raise Unreadable("the parts of a tensor")
        return iter(self.__reading__.parts(self.__reading__.operation("pair", self), 2))

    __mul__, __add__, __sub__, __neg__ = map(_operator, ["mul", "add", "sub", "neg"])
    __floordiv__, __getitem__, __pow__ = map(_operator, ["floordiv", "getitem", "pow"])
    __rmul__, __radd__ = __mul__, __add__


def _expression_of(value: Any) -> Any:
    if isinstance(value, _Tensor):
        return value.__expression__
    if isinstance(value, _Object):
        return Expression(["object", value.__origin__[0]])
    if type(value) in (tuple, list):
        return type(value)(map(_expression_of, value))
    if type(value) is dict:
        return {key: _expression_of(each) for key, each in value.items()}
    if type(value) is slice:
        return slice(*_expression_of((value.start, value.stop, value.step)))
    if value is not ... and type(value) not in _SETTINGS:
        raise Unreadable(f"a {type(value).__name__} as a value")
    return value


def _is_config(value: Any) -> bool:
    """Those of transformers, whose attributes may be computed."""
    return any(kind.__name__ == "PreTrainedConfig" for kind in type(value).__mro__)


class _Globals:
    """A function's globals, as attributes."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


@functools.cache
def _globals_named_in(code: CodeType) -> set[str]:
    """Refuses code that is not pure. Symbols would give `is` a wrong answer, except against a constant."""
    instructions = [*dis.get_instructions(code)]
    for before, each in zip([None, *instructions], instructions, strict=False):
        follows_a_constant = before is not None and before.opname == "LOAD_CONST" and not each.is_jump_target
        if not (_PURE_INSTRUCTIONS.fullmatch(each.opname) or (each.opname == "IS_OP" and follows_a_constant)):
            raise Unreadable(f"the instruction {each.opname}")
    if special := [name for name in code.co_names if name.startswith("__")]:
        raise Unreadable(special[0])
    return {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}


class Reading:
    """Of `module.method(*args, **kwargs)`, whose arguments are settings or expressions.

    Args:
        settings: Attributes on which the caller also depends.
        is_followed: Whether the code of a module that the method calls is read too.

    Attributes:
        expression: None if the method cannot be read; `refusal` then says why. Every tensor that the method read is in
            it, and is no fact: FSDP2 swaps parameters at each pass, so the caller looks them up at each call.
    """

    def __init__(
        self,
        module: nn.Module,
        method: str,
        settings: tuple[str, ...] = (),
        args: tuple[Any, ...] = (INPUT,),
        kwargs: Mapping[str, Any] = {},
        is_followed: Callable[[nn.Module], bool] = lambda _: True,
    ) -> None:
        self.facts: list[Fact] = []
        self._eager_facts: list[tuple[Any, ...]] = []  # with the owners themselves, which saves host time
        self._numbers: dict[tuple[int, str], int] = {}
        self._called: list[int] = []
        self._called_modules: list[nn.Module] = []
        self._is_followed = is_followed
        self.expression: Any = None
        self.used = self.refusal = ""
        self.results: list[Expression] = []
        root = _Object(self, module, 0, ())
        try:
            for name in settings:
                self._note(module, 0, name)
            function = self._forward(root) if method == "forward" else self.attribute(root, method)
            result = _expression_of(function(*self._symbols(args), **self._symbols(dict(kwargs))))
            if not {*map(id, self.results)} <= {*map(id, parts_of(result))}:  # an operation might write in place
                raise Unreadable("a tensor that is not part of its result")
            self.expression = result
        except Exception as error:  # whatever else it raises on symbols, it needs more than they give
            used = error if isinstance(error, Unreadable) else getattr(error, "name", None)  # as of a builtin
            self.used = str(used or "another operation")
            self.refusal = f"uses {self.used}, which cannot be checked"

    def _symbols(self, value: Any) -> Any:
        if type(value) is Expression:
            return _Tensor(self, value)
        if type(value) in (tuple, list):
            return type(value)(map(self._symbols, value))
        return {key: self._symbols(each) for key, each in value.items()} if type(value) is dict else value

    def rely_on(self, owner: Any, name: str) -> Any:
        """Adds an attribute to the facts, and returns it. This and `skip` are for a reading that is never compiled."""
        return self._note(owner, owner, name)[0]

    def skip(self, module: nn.Module) -> None:
        """Adds one to the modules that the caller will not call, and whose `forward` must stay what it is."""
        kind = self.rely_on(module, "__class__")
        self.rely_on(kind, "forward")
        self._check_is_called_plainly(kind)
        self._called_modules.append(module)

    def _check_is_called_plainly(self, kind: type) -> None:
        for name in ("__call__", "_call_impl"):
            if getattr(self.rely_on(kind, name), "__globals__", None) is not vars(nn.modules.module):
                raise Unreadable(f"{kind.__name__}.{name}")

    def modules_called(self, module: nn.Module) -> list[nn.Module] | None:
        """None if a fact no longer holds. The caller checks their hooks, and any `forward` of their instances."""
        if torch.compiler.is_compiling():  # blocks share one graph, so its guards must start from the given module
            values: list[Any] = [module]
            for place, name, expected, test in self.facts:
                values.append(getattr(values[place] if type(place) is int else place, name, _MISSING))
                if not test(values[-1], expected):
                    return None
            return [values[place] for place in self._called]
        for owner, name, expected, test in self._eager_facts:
            if (value := getattr(owner, name, _MISSING)) is not expected and not test(value, expected):
                return None
        return self._called_modules

    def _note(self, owner: Any, place: Any, name: str) -> tuple[Any, Any]:
        """Returns the attribute's value and its place."""
        value = expected = getattr(owner, name, _MISSING)
        is_own = type(place) is int and not isinstance(value, _CODE)
        test: Callable[[Any, Any], bool] = _is_counterpart if is_own else operator.is_
        if isinstance(value, MethodType):
            test = _is_same_method
        elif type(value) in (*_SETTINGS, tuple, list, dict):
            test, expected = _is_equal, copy.copy(value)
        if (key := (place if type(place) is int else id(place), name)) not in self._numbers:
            self.facts.append(Fact(place, name, expected, test))
            self._eager_facts.append((owner, name, expected, test))
            self._numbers[key] = len(self.facts)
        return value, self._numbers[key] if is_own else value

    def _symbol(self, value: Any, place: Any, path: tuple[str, ...] = ()) -> Any:
        if value is _MISSING or isinstance(value, Tensor):
            raise Unreadable("something from outside the module")
        return value if type(value) in _SETTINGS else _Object(self, value, place, path)

    def attribute(self, owner: _Object, name: str) -> Any:
        real, place, path = owner.__origin__
        if _is_config(real):
            return self._symbol(*self._note(real, place, name))
        stored = inspect.getattr_static(real, name, _MISSING)
        is_member = isinstance(real, nn.Module) and name in real._modules | real._parameters | real._buffers  # type: ignore[operator]
        is_computed = hasattr(type(stored), "__get__") and not isinstance(stored, (FunctionType, staticmethod))
        if (is_computed and not isinstance(stored, functools.partial)) or (stored is _MISSING and not is_member):
            raise Unreadable(name)
        if type(place) is int and isinstance(getattr(real, name), Tensor):
            return _Tensor(self, Expression(["tensor", *path, name]))
        value, place = self._note(real, place, name)
        if isinstance(value, MethodType) and value.__self__ is real:
            return MethodType(self._symbol(value.__func__, value.__func__), owner)
        return self._symbol(value, place, (*path, name))

    def _getattr(self, owner: _Object, name: str, default: Any) -> Any:
        real, place, _ = owner.__origin__
        if hasattr(real, name):
            return self.attribute(owner, name)
        self._note(real, place, name)
        return default

    def _forward(self, module: _Object) -> MethodType:
        real, place, _ = module.__origin__
        kind, _ = self._note(real, place, "__class__")
        self._called_modules += vars(real).get("_kernel_funcs", {}).values()  # which `kernels` may replace
        return MethodType(self._symbol(*self._note(kind, kind, "forward")), module)

    def call(self, callee: _Object, args: Any, kwargs: dict[str, Any]) -> Any:
        real, place, path = callee.__origin__
        if isinstance(real, nn.Module) and type(place) is int:
            if not self._is_followed(real):
                return self.unfollowed(callee, args, kwargs)
            self._check_is_called_plainly(type(real))
            self._called.append(place)
            self._called_modules.append(real)
            return self._forward(callee)(*args, **kwargs)
        is_partial = type(real) is functools.partial and not real.args
        if is_partial and all(type(each) in _SETTINGS for each in real.keywords.values()):
            keywords, _ = self._note(real, place, "keywords")
            return self._symbol(*self._note(real, place, "func"))(*args, **keywords | kwargs)
        if wrapped := wrapped_by(type(real).forward if isinstance(real, nn.Module) else real, kwargs):
            if isinstance(real, nn.Module):
                self.skip(real)
            return self._symbol(wrapped, wrapped)(*args, **kwargs)
        name = getattr(real, "__name__", ".".join(path))
        is_builtin = any(getattr(home, name, None) is real for home in (torch._C._nn, torch._C._VariableFunctions))
        if is_builtin or (type(real) is FunctionType and real.__globals__ is vars(F)):
            return self.operation(name, *args, **kwargs)
        if type(real) is not FunctionType:
            raise Unreadable(name)
        if real.__qualname__ == "AttentionInterface.get_interface":
            return self.unfollowed(callee, args, kwargs)
        return self._on_symbols(real)(*args, **kwargs)

    def unfollowed(self, callee: _Symbol, args: Any, kwargs: dict[str, Any]) -> _Tensor:
        return _Tensor(self, Expression(["call", *_expression_of((callee, args, kwargs))]))

    def _on_symbols(self, function: FunctionType) -> FunctionType:
        code, _ = self._note(function, function, "__code__")
        scope = _Globals(function)
        names = sorted(_globals_named_in(code) & function.__globals__.keys())
        symbols = {name: self._symbol(*self._note(scope, scope, name)) for name in names}
        contents = [self._symbol(*self._note(cell, cell, "cell_contents")) for cell in function.__closure__ or ()]
        defaults = function.__defaults__ and self._note(function, function, "__defaults__")[0]
        defaults = tuple(self._symbol(each, each) for each in defaults or ())
        symbols["__builtins__"] = {"getattr": lambda owner, name, default: self._getattr(owner, name, default)}
        return FunctionType(code, symbols, None, defaults, tuple(map(CellType, contents)))

    def operation(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "dropout":
            return _without_dropout(*args, **kwargs)
        if name not in OPERATIONS:
            raise Unreadable(name)
        operands = OPERATIONS[name](*args, **kwargs)
        result = _Tensor(self, Expression([name, *_expression_of(operands)]))
        return self.parts(result, operands[1]) if name == "chunk" else result

    def parts(self, whole: _Tensor, count: int) -> tuple[_Tensor, ...]:
        return tuple(_Tensor(self, Expression(["part", index, whole.__expression__])) for index in range(count))


def _without_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if p and training:
        raise Unreadable("dropout")
    return input
