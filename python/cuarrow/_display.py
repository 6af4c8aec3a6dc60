"""The `repr` and the HTML of batches, arrays and schemas.

Only the values that are shown are read. All text that comes from the data passes through `shorten`, which escapes it.
"""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from . import _native
from ._errors import Error, releases_memory_on_error
from ._native import Array, DataType, HostArray, HostBatch, RecordBatch, Schema

_ROWS = 10
# Widths are in characters.
_LINE_WIDTH = 100
_CELL_WIDTH = 32
_VALUE_WIDTH = 80
# The most columns in an HTML table, and the most that are listed by name and type.
_HTML_COLUMNS = 40
_LISTED_COLUMNS = 50
_GAP = "  "
_NUMBERS = ("int", "uint", "halffloat", "float", "double", "decimal")


class _Column(NamedTuple):
    """A column as text that is safe to print. If its values cannot be read, each is "?" and `problem` says why."""

    name: str
    type: str
    values: list[str]
    problem: str | None

    @property
    def is_numeric(self) -> bool:
        return self.type.startswith(_NUMBERS)


def escape(text: str) -> str:
    """The text with every unprintable character escaped as Python writes it."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def shorten(text: str, width: int) -> str:
    """The text escaped, and cut to `width` characters."""
    escaped = escape(text[: width + 1])
    return escaped if len(escaped) <= width else escaped[: width - 3] + "..."


@releases_memory_on_error
def array_text(array: Array | HostArray) -> str:
    column = _read("", array, _VALUE_WIDTH, quotes=True)
    items = column.values + ["..."] * (len(array) > _ROWS)
    values = f"[{', '.join(items)}]"
    if len(values) > _LINE_WIDTH:
        values = "[" + ",\n ".join(items) + "]"
    return "\n".join([_title(array), values, *_problems([column])])


@releases_memory_on_error
def array_html(array: Array | HostArray) -> str:
    column = _read("", array, _VALUE_WIDTH)
    return _html(_title(array), [column], [[column.type]], [*_more_rows(array), *_problems([column])])


@releases_memory_on_error
def batch_text(batch: RecordBatch | HostBatch) -> str:
    columns: list[_Column] = []
    padded: list[list[str]] = []
    room = _LINE_WIDTH + len(_GAP)
    for column in _read_columns(batch, batch.num_columns):
        cells = _pad([column.name, column.type, *column.values], column.is_numeric)
        room -= _width(cells[0]) + len(_GAP)
        if room < 0:
            break
        columns.append(column)
        padded.append(cells)
    table = [_GAP.join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join([_title(batch), *table, *_notes(batch, columns)])


@releases_memory_on_error
def batch_html(batch: RecordBatch | HostBatch) -> str:
    columns = list(_read_columns(batch, _HTML_COLUMNS))
    headings = [[column.name for column in columns], [column.type for column in columns]]
    return _html(_title(batch), columns, headings, _notes(batch, columns))


def schema_text(schema: Schema, nullable: list[bool], metadata: list[tuple[str, str]]) -> str:
    fields = [
        f"{shorten(name, _VALUE_WIDTH)}: {shorten(str(type), _LINE_WIDTH)}{'' if is_nullable else ' not null'}"
        for name, type, is_nullable in zip(
            schema.names[:_LISTED_COLUMNS], schema.types, nullable, strict=False
        )
    ]
    pairs = [
        f"metadata {shorten(key, _CELL_WIDTH)}: {shorten(value, 2 * _CELL_WIDTH)}"
        for key, value in sorted(metadata)[:_ROWS]
    ]
    lines = [f"cuarrow.Schema: {_count(len(nullable), 'column')}", *fields]
    lines += _more(len(nullable) - len(fields), "column")
    return "\n".join([*lines, *pairs, *_more(len(metadata) - len(pairs), "metadata key")])


def _read(name: str, array: Array | HostArray, width: int, quotes: bool = False) -> _Column:
    try:
        values, problem = _native.preview(array, _ROWS, width, quotes), None
    except Error as error:
        values, problem = ["?"] * min(len(array), _ROWS), shorten(str(error), 3 * _LINE_WIDTH)
    cells = [shorten(value, width) for value in values]
    return _Column(shorten(name, width), _short_type(array.type, width), cells, problem)


def _read_columns(batch: RecordBatch | HostBatch, max_columns: int) -> Iterator[_Column]:
    """Reads each of the first columns only when it is asked for."""
    for position, name in enumerate(batch.schema.names[:max_columns]):
        yield _read(name, batch[position], _CELL_WIDTH)


def _short_type(type: DataType, width: int) -> str:
    """A dictionary's keys and order are left out, since they would fill a cell. The schema shows them."""
    return shorten(
        re.sub(r"^dictionary<values=(.*), indices=\w+, ordered=\d>$", r"dictionary<\1>", str(type)), width
    )


def _title(data: Array | HostArray | RecordBatch | HostBatch) -> str:
    device = f" on {data.device}" if isinstance(data, Array | RecordBatch) and data.device else ""
    if isinstance(data, Array | HostArray):
        contents = f" of {_short_type(data.type, _VALUE_WIDTH)}"
    else:
        contents = f", {_count(data.num_columns, 'column')}"
    return f"cuarrow.{type(data).__name__}{device}: {_count(len(data), 'row')}{contents}"


def _notes(batch: RecordBatch | HostBatch, shown: Sequence[_Column]) -> list[str]:
    """The lines under a table, about what it leaves out."""
    hidden = slice(len(shown), len(shown) + _LISTED_COLUMNS)
    schema = batch.schema
    listed = [
        f"{shorten(name, _CELL_WIDTH)} ({_short_type(type, _CELL_WIDTH)})"
        for name, type in zip(schema.names[hidden], schema.types[hidden], strict=True)
    ]
    if len(shown) + len(listed) < batch.num_columns:
        listed.append("...")
    lines = [f"{line}:" for line in _more(batch.num_columns - len(shown), "column")]
    for item in [f"{item}," for item in listed[:-1]] + listed[-1:]:
        if len(lines[-1]) + len(item) >= _LINE_WIDTH:
            lines.append("   ")
        lines[-1] += f" {item}"
    return [*(_more_rows(batch) if shown else []), *lines, *_problems(shown)]


def _problems(columns: Iterable[_Column]) -> list[str]:
    reasons = dict.fromkeys(column.problem for column in columns if column.problem)
    return [f"? cannot be read: {reason}" for reason in reasons]


def _more_rows(data: Array | HostArray | RecordBatch | HostBatch) -> list[str]:
    return _more(len(data) - _ROWS, "row")


def _more(number: int, noun: str) -> list[str]:
    return [f"... {_count(number, f'more {noun}')}"] if number > 0 else []


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _width(text: str) -> int:
    """How many cells of a terminal the text takes."""
    letters = (letter for letter in text if not unicodedata.combining(letter))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)


def _pad(cells: list[str], on_the_left: bool) -> list[str]:
    width = max(map(_width, cells))
    spaces = (" " * (width - _width(cell)) for cell in cells)
    return [space + cell if on_the_left else cell + space for cell, space in zip(cells, spaces, strict=True)]


def _html(title: str, columns: Sequence[_Column], headings: list[list[str]], notes: list[str]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head = "".join(row("th", cells) for cells in headings)
    body = "".join(row("td", cells) for cells in zip(*(column.values for column in columns), strict=True))
    table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
    foot = f"<p>{'<br>'.join(map(html.escape, notes))}</p>" if notes else ""
    # These classes keep Jupyter from reading text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(title)}</p>{table}{foot}</div>'
