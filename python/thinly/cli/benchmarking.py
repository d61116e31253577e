"""`thinly bench`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from thinly._machine import device_name
from thinly._timer import Timer
from thinly.bench import output, shape
from thinly.bench.cases import Case, Suite
from thinly.bench.csr_peer import read_dlmc
from thinly.bench.suites import SUITES, cpu, csr
from thinly.cli.options import DTYPES, DeviceOption, Precision, chosen_device, new_console

_READ_DLMC = {"cpu": cpu.run, "csr": csr.run}


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help="Suites to run, or `all`. With none, lists them.")
    ] = None,
    layer: Annotated[
        str | None,
        typer.Option("--shape", metavar="TOKENS,OUT,IN", help="Will 2:4 pay for this layer?"),
    ] = None,
    dtype: Annotated[
        Precision | None, typer.Option(help="For --shape. By default bf16, or fp32 on the CPU.")
    ] = None,
    json: Annotated[
        Path, typer.Option(help="The results file. Other suites' results in it are kept.")
    ] = Path("thinly-bench.json"),
    data: Annotated[
        Path | None, typer.Option(help="For the cpu and csr suites: a folder of DLMC patterns.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Check thinly's results, and time it beside its peers."""
    console, where = new_console(), chosen_device(device)
    chosen = _named_suites(suites or [], where)
    if data is not None:
        readers = {name: run for name, run in _READ_DLMC.items() if name in chosen}
        if not readers:
            raise ValueError(
                "only the cpu and csr suites read --data; run `thinly bench cpu --data FOLDER`"
            )
        patterns = read_dlmc(data)
        for name, run in readers.items():
            chosen[name] = replace(chosen[name], run=partial(run, dlmc=patterns))
    if layer is not None:
        sizes = shape.parse_shape(layer)
        precision = dtype.value if dtype else "bf16" if where.type == "cuda" else "fp32"
        chosen["shape"] = Suite(
            "{} tokens through a {} x {} layer in ".format(*sizes) + precision,
            lambda timer: shape.run(timer, sizes, DTYPES[precision]),
            where.type,
        )
    if not chosen:
        for name, suite in SUITES.items():
            console.print(f"{name:12} {suite.summary}")
        console.print("\nRun `thinly bench SUITE...`, or `thinly bench --shape TOKENS,OUT,IN`.")
        return
    output.read_results(json)
    for name, suite in chosen.items():
        cases = _run_suite(console, name, suite, json)
        if name == "shape":
            console.print(shape.verdict(cases))
    console.print(f"The results are in {json}.")


def _named_suites(names: list[str], device: torch.device) -> dict[str, Suite]:
    runnable = {n: s for n, s in SUITES.items() if s.device == "cpu" or device.type == "cuda"}
    for name in names:
        if name != "all" and name not in SUITES:
            raise ValueError(f"there is no suite {name!r}; use one of {', '.join(SUITES)}, or all")
        if name not in runnable and name != "all":
            raise ValueError(
                f"`bench {name}` needs a CUDA GPU; on the CPU, use `bench cpu` or --shape"
            )
    return runnable if "all" in names else {name: SUITES[name] for name in names}


def _run_suite(console: Console, name: str, suite: Suite, results: Path) -> list[Case]:
    device = torch.device(suite.device)
    torch.manual_seed(0)
    with console.status(f"Running {name}"):
        cases = list(suite.run(Timer(device)))
    console.print(output.table(f"{suite.summary}, on {device_name(device)}", cases), "")
    output.write_results(results, name, device, cases)
    return cases
