"""`thinly prune`."""

import math
import re
import shlex
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any

import typer

import thinly
from thinly import language
from thinly._paths import expanded
from thinly.calibration import BY_MAGNITUDE, n_of_m
from thinly.cli import distilling, options
from thinly.cli.data import Data, Inputs, Portions
from thinly.cli.destination import staged
from thinly.cli.inspection import print_summary
from thinly.cli.source import Source
from thinly.convert import body_layers
from thinly.sparsifiers import Sparsifier


class Method(Enum):
    magnitude = "magnitude"
    wanda = "wanda"
    sparsegpt = "sparsegpt"
    refit = "refit"


class Encoding(Enum):
    fp8 = "fp8"


_CALIBRATED = {
    Method.wanda: thinly.Wanda,
    Method.sparsegpt: thinly.SparseGPT,
    Method.refit: thinly.Refit,
}


def prune(
    model: options.ModelArgument,
    sparsity: Annotated[
        str, typer.Option(help="The share to drop, as 0.5 or 50%; or n:m, such as 2:4.")
    ],
    out: options.OutOption,
    method: Annotated[Method | None, typer.Option(help="With --data, refit by default.")] = None,
    data: options.OptionalDataOption = None,
    column: options.ColumnOption = None,
    encoding: options.EncodingOption = None,
    samples: Annotated[int, typer.Option(min=1, help="Windows or files to calibrate on.")] = 128,
    context: options.ContextOption = None,
    include: Annotated[
        list[str] | None,
        typer.Option(help="A glob over layer names. By default, all but heads and embeddings."),
    ] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="Layers to leave dense.")] = None,
    keep_dense: Annotated[
        str, typer.Option(help="The share of weights to leave dense, where pruning hurts most.")
    ] = "0",
    distil_tokens: Annotated[
        int, typer.Option(min=0, help="Then train on so many tokens, with MODEL as the teacher.")
    ] = 0,
    quantize: Annotated[Encoding | None, typer.Option(help="Store 2:4 layers in FP8.")] = None,
    dtype: options.DtypeOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Prune a transformers model, save it packed, and tell what that cost."""
    pattern, spared = parse_sparsity(sparsity), _share("--keep-dense", keep_dense)
    sparsifier = _sparsifier(method or Method.refit, pattern)
    if data is None:
        _refuse_without_data(method, spared, distil_tokens)
    if quantize is not None and pattern != "2:4":
        raise ValueError(f"--quantize {quantize.value} needs --sparsity 2:4")
    rank, ranks = distilling.ranks()
    if ranks > 1 and not distil_tokens:
        raise ValueError("only --distil-tokens runs on several ranks; start it without torchrun")
    where, source, folder = options.chosen_device(device), Source(model), expanded(out)
    console, unfinished = options.new_console(), distilling.Unfinished(folder)
    inputs = None if data is None else Data(source, data, column, encoding, context)

    def read() -> Portions:
        return Portions([], []) if inputs is None else inputs.for_pruning(samples, distil_tokens)

    def load() -> Any:
        return source.model(where, options.chosen_dtype(dtype))

    def pruned(loaded: Any, calibration: list[Inputs]) -> dict[str, str]:
        if inputs is not None and (method is not Method.magnitude or spared):
            console.print(f"Calibrating on {inputs.amount(calibration)} of {data}.")
        report = thinly.prune(
            loaded,
            sparsifier,
            include=include or body_layers(loaded),
            exclude=exclude or None,
            calibration=calibration or None,
            keep_dense=spared,
        )
        if not report.layers:
            name, reason = next(iter(report.skipped.items()))
            raise ValueError(f"no layer can be pruned; {name}, for one, cannot because {reason}")
        if short := [layer for layer in report.layers if BY_MAGNITUDE in (layer.reason or "")]:
            console.print(
                f"{len(short)} matrices of experts needed more calibration data. "
                f"In {short[0].name}, for one, {short[0].reason}."
            )
        return report.skipped

    if rank > 0:
        with distilling.joined(where):
            unfinished.distil(load(), read().lessons)
        return
    with distilling.joined(where), staged(folder, overwrite, source) as new:
        portions, loaded = read(), load()
        size, quality = thinly.checkpoint.model_bytes(loaded), None
        if inputs is not None:
            inputs.complete([*portions.calibration, *portions.held_out], loaded)
            quality = _quality(inputs, portions.held_out, loaded)
        if not distil_tokens:
            skipped = pruned(loaded, portions.calibration)
        else:
            settings = [sparsifier, include, exclude, spared, loaded.dtype]
            tokens = [each["input_ids"] for each in (*portions.calibration, *portions.lessons)]
            found = unfinished.resume(settings, [*loaded.parameters(), *tokens])
            if found is None:
                unfinished.keep(loaded, skipped := pruned(loaded, portions.calibration))
                loaded = None  # So that there is room for the teacher.
                loaded = load()
            else:
                skipped = found
                console.print(f"Resuming from {unfinished.folder}.")
            loaded = unfinished.distil(loaded, portions.lessons)
        if quantize is not None:
            skipped = thinly.quantize(loaded, quantize.value).skipped | skipped
        verdict = None if quality is None else quality(loaded)
        thinly.save_pretrained(loaded, new)
    if distil_tokens:
        unfinished.remove()

    for name, reason in skipped.items():
        console.print(f"Skipped {name}: {reason}")
    print_summary(console, thinly.checkpoint.describe(folder), size)
    console.print(verdict or "Its quality was not measured, because that needs --data.")
    console.print(f"The model is in {folder}. Next, compare it on other data, and for speed:")
    line = ["thinly", "eval", str(folder), "--against", model, "--data", "OTHER_DATA"]
    console.print(f"  {shlex.join(line)}")


def parse_sparsity(text: str) -> float | str:
    words = "".join(text.split())
    return words if n_of_m(words) else _share("--sparsity", text, ", or n:m such as 2:4")


def _share(option: str, text: str, other_forms: str = "") -> float:
    words = "".join(text.split())
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", words):
        raise ValueError(f"{option} is {text!r}; give a share such as 0.5 or 50%{other_forms}")
    share = float(words[:-1] + "e-2" if words.endswith("%") else words)
    if share >= 1:
        meant = f"; did you mean {words}%?" if share < 100 and "%" not in words else ""
        raise ValueError(f"{option} is {words}, which is every weight{meant}")
    return share


def _sparsifier(method: Method, pattern: float | str) -> Sparsifier:
    if method is not Method.magnitude:
        return _CALIBRATED[method](pattern)
    return n_of_m(str(pattern)) or thinly.Magnitude(float(pattern))


def _refuse_without_data(method: Method | None, spared: float, distil_tokens: int) -> None:
    if method is None:
        raise ValueError(
            "give --data, a sample of the model's input, from which pruning learns what to keep; "
            "or give --method magnitude, which needs none but ruins most language models"
        )
    needs = {
        f"--method {method.value}": method is not Method.magnitude,
        "--keep-dense": spared,
        "--distil-tokens": distil_tokens,
    }
    for option in filter(needs.get, needs):
        raise ValueError(f"{option} needs --data, a sample of the model's input")


def _quality(data: Data, held_out: list[Inputs], dense: Any) -> Callable[[Any], str]:
    """Measures the model as it is now, and gives what compares a later one with that."""
    on = f"on {data.amount(held_out)} held out"
    windows = [each["input_ids"][0] for each in held_out] if data.predicts_text else []
    if windows and language.is_causal(dense, windows[0]):

        def score(model: Any) -> float:
            if not math.isfinite(result := language.perplexity(model, windows)):
                raise ValueError(f"the perplexity is {result}; in fp16, try --dtype fp32")
            return result

        before = score(dense)
        return lambda model: f"Perplexity {on}: {before:.2f} before, and now {score(model):.2f}."
    expected = list(language.answers(dense, held_out))

    def compare(model: Any) -> str:
        found = language.Agreement.between(language.answers(model, held_out), expected)
        return f"Agreement with the model as it was, {on}: {found.value:.3f}, {found.measure}."

    return compare
