"""Results, and the files that hold them.

A file has one JSON object on each line. A line with the key `group` starts a run of that group, and the lines
after it are the results of that run, as its programs printed them.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path


class FigureError(Exception):
    """Results cannot be read, or cannot fill a table."""


@dataclass(frozen=True)
class Result:
    """One measurement. `benchmark` names its table, `case` the work, and `who` what did the work."""

    benchmark: str
    case: str
    who: str
    value: float
    unit: str

    def __post_init__(self) -> None:
        if not all(isinstance(name, str) for name in (self.benchmark, self.case, self.who, self.unit)):
            raise TypeError("benchmark, case, who and unit must be strings")
        if not isinstance(self.value, int | float) or not math.isfinite(self.value):
            raise TypeError("the value must be a finite number")


@dataclass
class Run:
    """One run of one group of programs. The run has failed if it has any errors."""

    group: str
    gpu: str
    driver: str
    errors: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    def to_lines(self) -> str:
        start = {"group": self.group, "gpu": self.gpu, "driver": self.driver, "errors": self.errors}
        objects = [start, *map(asdict, self.results)]
        return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects)


def read_runs(path: Path) -> list[Run]:
    runs: list[Run] = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            fields = json.loads(line)
            if "group" in fields:
                runs.append(Run(**fields))
            elif runs:
                runs[-1].results.append(Result(**fields))
            else:
                raise ValueError("a line that names the group must come before its results")
        except (TypeError, ValueError) as error:
            raise FigureError(f"{path}, line {number}: {error}") from error
    return runs
