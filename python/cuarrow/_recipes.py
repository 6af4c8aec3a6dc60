"""Showing and repeating the calls that built an expression or an aggregate. The native module records them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _native
from ._display import shorten
from ._native import Array

# `(None, value)` is an argument. `(name, count)` calls a function or a method with the last `count` results.
_Step = tuple[str | None, Any]

_FUNCTIONS = ("col", "lit", "if_else", "count_rows")
_PREFIXES = {"__neg__": "-", "__invert__": "~"}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_OTHERS = {"and": "&", "or": "|", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {f"__{name}__": symbol for name, symbol in (_ARITHMETIC | _OTHERS).items()}
_REFLECTED = {f"__r{name[2:]}": symbol for name, symbol in _OPERATORS.items()}
_LISTED_VALUES = 10


class _Source(NamedTuple):
    text: str
    is_operation: bool = False

    @property
    def as_operand(self) -> str:
        return f"({self.text})" if self.is_operation else self.text


def rebuild(steps: Sequence[_Step]) -> Any:
    """The expression or the aggregate that the steps make."""

    def call(name: str, arguments: list[Any]) -> Any:
        return getattr(_native if name in _FUNCTIONS else _native.Expr, name)(*arguments)

    return _follow(steps, lambda value: value, call)


def describe(steps: Sequence[_Step]) -> str:
    """The steps as Python source."""
    return shorten(_follow(steps, lambda value: _Source(_describe_value(value)), _describe_call).text, 2000)


def _follow(
    steps: Sequence[_Step], on_value: Callable[[Any], Any], on_call: Callable[[str, list[Any]], Any]
) -> Any:
    stack: list[Any] = []
    for name, detail in steps:
        if name is None:
            stack.append(on_value(detail))
        else:
            first = len(stack) - detail
            stack[first:] = [on_call(name, stack[first:])]
    return stack.pop()


def _describe_value(value: Any) -> str:
    if isinstance(value, Array):
        return f"<cuarrow.Array of {value.type}>"
    if isinstance(value, list):
        shown = [*map(_describe_value, value[:_LISTED_VALUES])] + ["..."] * (len(value) > _LISTED_VALUES)
        return f"[{', '.join(shown)}]"
    return shorten(repr(value), 80)


def _describe_call(name: str, arguments: list[_Source]) -> _Source:
    if name in _FUNCTIONS:
        return _Source(f"{name}({', '.join(argument.text for argument in arguments)})")
    this, *others = arguments
    if name in _PREFIXES:
        return _Source(_PREFIXES[name] + this.as_operand, True)
    if name in _OPERATORS:
        return _Source(f"{this.as_operand} {_OPERATORS[name]} {others[0].as_operand}", True)
    if name in _REFLECTED:
        return _Source(f"{others[0].as_operand} {_REFLECTED[name]} {this.as_operand}", True)
    return _Source(f"{this.as_operand}.{name}({', '.join(argument.text for argument in others)})")
