"""Lays results out as a table. The results decide the rows, and a `Table` decides the columns."""

from dataclasses import dataclass

from .results import FigureError, Result


@dataclass(frozen=True)
class Column:
    """Shows the result of each row that has this unit, and this `who` and `case` if they are given."""

    title: str
    unit: str
    who: str | None = None
    case: str | None = None
    may_have_gaps: bool = False

    def shows(self, result: Result) -> bool:
        return (
            self.unit == result.unit and self.who in (None, result.who) and self.case in (None, result.case)
        )


@dataclass(frozen=True)
class Ratio:
    """A column of one result of each row divided by another."""

    title: str
    numerator: Column
    denominator: Column
    as_percent: bool = False


@dataclass(frozen=True)
class Comparison:
    """Gives the chart one bar for each case that `ours` and any of `peers` have. The fastest peer counts."""

    title: str
    unit: str
    peers: tuple[str, ...]
    ours: str = "cuarrow"


@dataclass(frozen=True)
class Table:
    benchmark: str
    heading: str
    columns: tuple[Column | Ratio, ...]
    comparisons: tuple[Comparison, ...] = ()
    # The label of a result's row, as a format of the result's fields.
    row: str = "{case}"

    def to_markdown(self, results: list[Result]) -> str:
        """Raises `FigureError` if a result that a cell needs is missing or repeated."""
        rows = self._rows(results)
        lines = [
            [self.heading, *(column.title for column in self.columns)],
            ["---", *["---:"] * len(self.columns)],
            *(
                [label, *(self._cell(label, row, each) for each in self.columns)]
                for label, row in rows.items()
            ),
        ]
        return "\n".join("|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines)

    def _rows(self, results: list[Result]) -> dict[str, list[Result]]:
        own = [result for result in results if result.benchmark == self.benchmark]
        for column in self.columns:
            if isinstance(column, Column) and not any(map(column.shows, own)):
                raise FigureError(
                    f"the table {self.benchmark!r} has no result for the column {column.title!r}"
                )
        if "{who}" in self.row:
            own.sort(key=lambda result: not result.who.startswith("cuarrow"))
        rows: dict[str, list[Result]] = {}
        for result in own:
            rows.setdefault(self.row.format_map(vars(result)).replace("|", r"\|"), []).append(result)
        return rows

    def _cell(self, label: str, row: list[Result], column: Column | Ratio) -> str:
        if isinstance(column, Ratio):
            top, bottom = (self._find(label, row, each) for each in (column.numerator, column.denominator))
            if not (top and bottom and bottom.value):
                return ""
            ratio = top.value / bottom.value
            return f"{100 * ratio:.0f}" if column.as_percent else format_number(ratio)
        if (result := self._find(label, row, column)) is None:
            return ""
        is_compared = any((each.ours, each.unit) == (result.who, result.unit) for each in self.comparisons)
        return f"**{format_number(result.value)}**" if is_compared else format_number(result.value)

    def _find(self, label: str, row: list[Result], column: Column) -> Result | None:
        found = list(filter(column.shows, row))
        if len(found) > 1 or not (found or column.may_have_gaps):
            place = f"the row {label!r} and the column {column.title!r}"
            count = f"{len(found)} results" if found else "no result"
            raise FigureError(f"the table {self.benchmark!r} has {count} for {place}")
        return found[0] if found else None


def format_number(value: float) -> str:
    decimals = 0 if isinstance(value, int) or value >= 99.95 else 1 if value >= 3 else 2
    return f"{value:,.{decimals}f}"
