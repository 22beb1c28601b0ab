"""Reads a module's method as one expression, with every fact that the expression rests on.

The method's bytecode may only compute: it cannot store outside its locals, import, catch or enter a context. It runs
with no builtins, and with a symbol in place of each argument, global and closure variable. So all that it can learn is
an attribute of a symbol, which is noted as a `Fact`, and all that it can call is one of `_OPERATIONS`, or Python code
that is read in the same way. While the facts hold, the method computes the expression and does nothing else.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import re
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# An expression is a tuple of one of these names and its arguments, with their defaults filled in; or ("input",),
# ("tensor", *attribute names), or ("part", index, the expression of a "chunk").
_OPERATIONS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "linear": lambda input, weight, bias=None: (input, weight, bias),
    "silu": lambda input, inplace=False: (input, inplace),
    "gelu": lambda input, approximate="none": (input, approximate),
    "sigmoid": lambda input: (input,),
    "mul": lambda input, other: (input, other),
    "add": lambda input, other: (input, other),
    "clamp": lambda input, min=None, max=None: (input, min, max),
    "chunk": lambda input, chunks, dim=0: (input, chunks, dim),
    "getitem": lambda input, index: (input, index),
}
_PURE_INSTRUCTIONS = re.compile(
    r"RESUME|NOP|NOT_TAKEN|EXTENDED_ARG|PUSH_NULL|POP_TOP|COPY|COPY_FREE_VARS|SWAP|DUP_TOP|ROT_\w+|RETURN_(VALUE|CONST)"
    r"|LOAD_(CONST|SMALL_INT|DEREF|GLOBAL|ATTR|METHOD)|(LOAD|STORE|DELETE)_FAST\w*|UNPACK_SEQUENCE|DICT_MERGE"
    r"|PRECALL|KW_NAMES|CALL(_KW|_METHOD|_FUNCTION\w*)?|(BINARY|UNARY|JUMP|POP_JUMP)_\w+|(COMPARE|CONTAINS)_OP|TO_BOOL"
    r"|BUILD_(TUPLE|LIST|SLICE|MAP)|LIST_\w+|CALL_INTRINSIC_1"
)
_SETTINGS = bool, int, float, str, type(None)
_CODE = FunctionType, BuiltinFunctionType, ModuleType, type  # which all instances share
_MISSING = object()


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


class _Tensor(_Symbol):
    def __init__(self, reading: Reading, *expression: Any) -> None:
        self.__reading__ = reading
        self.__expression__ = expression
        reading.unused[id(self)] = self

    def __getattr__(self, name: str) -> Any:
        if name not in _OPERATIONS or not hasattr(Tensor, name):
            raise Unreadable(f"a tensor's {name}")
        return MethodType(_Object(self.__reading__, getattr(torch._C._VariableFunctions, name), None, ()), self)

    def __mul__(self, other: Any) -> Any:
        return self.mul(other)

    def __add__(self, other: Any) -> Any:
        return self.add(other)

    def __getitem__(self, index: Any) -> Any:
        return self.__reading__.operation("getitem", self, index)

    __rmul__, __radd__ = __mul__, __add__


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
    """Of `module.method(input)`. The caller also depends on the attributes named in `settings`.

    Attributes:
        expression: None if the method cannot be read; `refusal` then says why. Every tensor that the method read is in
            it, and is no fact: FSDP2 swaps parameters at each pass, so the caller looks them up at each call.
    """

    def __init__(self, module: nn.Module, method: str, settings: tuple[str, ...] = ()) -> None:
        self.facts: list[Fact] = []
        self._eager_facts: list[tuple[Any, ...]] = []  # with the owners themselves, which saves host time
        self._numbers: dict[tuple[int, str], int] = {}
        self._called: list[int] = []
        self._called_modules: list[nn.Module] = []
        self.expression: Any = None
        self.refusal = ""
        self.unused: dict[int, _Tensor] = {}
        root, x = _Object(self, module, 0, ()), _Tensor(self, "input")
        try:
            for name in settings:
                self._note(module, 0, name)
            result = self._forward(root)(x) if method == "forward" else self.attribute(root, method)(x)
            if [*self.unused] != [id(result)]:  # another operation might write in place
                raise Unreadable("a tensor that is not part of its result")
            self.expression = result.__expression__
        except Exception as error:  # whatever else it raises on symbols, it needs more than they give
            used = error if isinstance(error, Unreadable) else getattr(error, "name", None)  # as of a builtin
            self.refusal = f"uses {used or 'another operation'}, which cannot be checked"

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
        elif type(value) in (*_SETTINGS, tuple, dict):
            test, expected = _is_equal, dict(value) if type(value) is dict else value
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
        stored = inspect.getattr_static(real, name, _MISSING)
        is_member = isinstance(real, nn.Module) and name in real._modules | real._parameters | real._buffers  # type: ignore[operator]
        is_computed = hasattr(type(stored), "__get__") and not isinstance(stored, (FunctionType, staticmethod))
        if (is_computed and not isinstance(stored, functools.partial)) or (stored is _MISSING and not is_member):
            raise Unreadable(name)
        if type(place) is int and isinstance(getattr(real, name), Tensor):
            return _Tensor(self, "tensor", *path, name)
        value, place = self._note(real, place, name)
        if isinstance(value, MethodType) and value.__self__ is real:
            return MethodType(self._symbol(value.__func__, value.__func__), owner)
        return self._symbol(value, place, (*path, name))

    def _forward(self, module: _Object) -> MethodType:
        kind, _ = self._note(*module.__origin__[:2], "__class__")
        return MethodType(self._symbol(*self._note(kind, kind, "forward")), module)

    def call(self, callee: _Object, args: Any, kwargs: dict[str, Any]) -> Any:
        real, place, path = callee.__origin__
        if isinstance(real, nn.Module) and type(place) is int:
            for name in ("__call__", "_call_impl"):
                method, _ = self._note(type(real), type(real), name)
                if getattr(method, "__globals__", None) is not vars(nn.modules.module):
                    raise Unreadable(f"{type(real).__name__}.{name}")
            self._called.append(place)
            self._called_modules.append(real)
            return self._forward(callee)(*args, **kwargs)
        is_partial = type(real) is functools.partial and not real.args
        if is_partial and all(type(each) in _SETTINGS for each in real.keywords.values()):
            keywords, _ = self._note(real, place, "keywords")
            return self._symbol(*self._note(real, place, "func"))(*args, **keywords | kwargs)
        name = getattr(real, "__name__", ".".join(path))
        is_builtin = any(getattr(home, name, None) is real for home in (torch._C._nn, torch._C._VariableFunctions))
        if is_builtin or (type(real) is FunctionType and real.__globals__ is vars(F)):
            return self.operation(name, *args, **kwargs)
        if type(real) is not FunctionType:
            raise Unreadable(name)
        return self._on_symbols(real)(*args, **kwargs)

    def _on_symbols(self, function: FunctionType) -> FunctionType:
        code, _ = self._note(function, function, "__code__")
        scope = _Globals(function)
        names = sorted(_globals_named_in(code) & function.__globals__.keys())
        symbols = {name: self._symbol(*self._note(scope, scope, name)) for name in names}
        contents = [self._symbol(*self._note(cell, cell, "cell_contents")) for cell in function.__closure__ or ()]
        defaults = function.__defaults__ and self._note(function, function, "__defaults__")[0]
        defaults = tuple(self._symbol(each, each) for each in defaults or ())
        return FunctionType(code, symbols | {"__builtins__": {}}, None, defaults, tuple(map(CellType, contents)))

    def operation(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name not in _OPERATIONS:
            raise Unreadable(name)
        arguments = _OPERATIONS[name](*args, **kwargs)
        for each in arguments:
            self.unused.pop(id(each), None)
        repr([each for each in arguments if not isinstance(each, _Tensor)])  # raises for a symbol among the constants
        expression = name, *(each.__expression__ if isinstance(each, _Tensor) else each for each in arguments)
        parts = [("part", index, expression) for index in range(arguments[1])] if name == "chunk" else [expression]
        results = [_Tensor(self, *part) for part in parts]
        return tuple(results) if name == "chunk" else results[0]
