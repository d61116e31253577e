"""Benchmark results as a table and as JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

import thinly
from thinly._machine import device_name
from thinly.bench.cases import SUBJECT, Case


def table(title: str, cases: list[Case]) -> Table:
    variants = list(dict.fromkeys(variant for case in cases for variant in case.microseconds))
    variants.sort(key=SUBJECT.__eq__)
    result = Table(title=Text(title), title_justify="left", box=None, pad_edge=False)
    result.add_column("case")
    for variant in variants:
        result.add_column(f"{variant} µs", justify="right")
    for heading in ("speedup", "floor", "note"):
        result.add_column(heading)
    for case in cases:
        times = [case.microseconds.get(variant) for variant in variants]
        cells = [case.name, *("" if time is None else f"{time:,.1f}" for time in times)]
        cells += [f"{case.speedup:.2f}x {case.baseline}", _verdict(case), case.note]
        result.add_row(*map(Text, cells))
    return result


def _verdict(case: Case) -> str:
    if case.floor is None:
        return ""
    return f"{case.floor:.2f}x {'met' if case.speedup >= case.floor else 'MISSED'}"


def read_results(path: Path) -> dict[str, Any]:
    """What an earlier run left in `path`. Anything else there is refused, not overwritten."""
    if not path.exists():
        if not path.parent.is_dir():
            raise ValueError(
                f"the folder {path.parent} does not exist; create it, or change --json"
            )
        return {}
    try:
        return dict(json.loads(path.read_text(encoding="utf-8"))["suites"])
    except (ValueError, KeyError, TypeError, OSError):
        raise ValueError(f"{path} is not a thinly results file; choose another --json") from None


def write_results(path: Path, suite: str, device: torch.device, cases: list[Case]) -> None:
    """Replaces one suite's results in `path`, and keeps the others."""
    suites = read_results(path)
    suites[suite] = {
        "device": device_name(device),
        "torch": str(torch.__version__),
        "thinly": thinly.__version__,
        "cases": [
            asdict(case)
            | {
                "microseconds": {name: round(us, 2) for name, us in case.microseconds.items()},
                "speedup": round(case.speedup, 3),
            }
            for case in cases
        ],
    }
    path.write_text(json.dumps({"suites": suites}, indent=1) + "\n", encoding="utf-8")
