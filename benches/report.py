"""How the Python benchmarks give their results."""

import json


def report(benchmark: str, case: str, who: str, value: float, unit: str) -> None:
    """Prints one result as a line of JSON."""
    result = {"benchmark": benchmark, "case": case, "who": who, "value": value, "unit": unit}
    print(json.dumps(result), flush=True)
