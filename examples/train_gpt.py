"""Finds how many steps each 2:4 recipe needs to reach the loss of dense FP8, on a byte-level GPT.

    python examples/train_gpt.py    # about eight minutes on a Hopper GPU

The model is narrow, so that it sees over 20 tokens for each parameter, as in real pretraining. The
learning rate is the best for dense. A shorter dense run tells what a step is worth, and so how many
more would make up a recipe's loss. A narrow model gains no time: for the speed to equal loss,
divide the step speed that `thinly bench llama` measures on a wide one by the steps needed.

A recipe is an operand, or several in turn with their shares of the steps: weights:0.6,none:0.4.
The text is the Python source installed beside torch. A run sees no byte twice if there is enough.
"""

import argparse
import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import thinly
from thinly.bench import Amount, ResultsFile

DENSE = "none"
RECIPES = ["activations", "activations:0.8,none:0.2", "weights", "weights:0.6,activations:0.4"]
# In a shorter run the model learns to copy at a step that is chance, which moves its loss more
# than any recipe does.
SIZES = {"width": 192, "depth": 6, "context": 256, "batch": 64, "steps": 4500, "seeds": 2}
# The most steps that the docs allow 2:4 activations, as a multiple of dense's.
LIMITS = {"squared_relu": 1.05, "swiglu": 1.12}
SHORTER = 0.75
# A recipe that needs more steps than this gains no time, and two seeds are enough to tell.
FAR_BEHIND = 1.3
HEAD_WIDTH = 64
HELD_OUT_BATCHES, SCORED_AT_ONCE, SCORES_PER_RUN = 128, 16, 8


class Mlp(nn.Module):
    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.activation = activation
        hidden = round(8 * width / 3 / 64) * 64 if activation == "swiglu" else 4 * width
        self.gate = nn.Linear(width, hidden, bias=False) if activation == "swiglu" else None
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is not None:
            return self.down(F.silu(self.gate(x)) * self.up(x))
        x = self.up(x)
        return self.down(F.gelu(x) if self.activation == "gelu" else F.relu(x).square())


class Block(nn.Module):
    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = Mlp(width, activation)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(normalised(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(normalised(x))


class Gpt(nn.Module):
    """It has RMS norms, learnt positions and no biases."""

    def __init__(self, options: argparse.Namespace, activation: str) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, options.width)
        self.places = nn.Parameter(torch.empty(options.context, options.width))
        self.blocks = nn.ModuleList(Block(options.width, activation) for _ in range(options.depth))
        self.head = nn.Linear(options.width, 256, bias=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of the windows from those before it."""
        windows = windows.long()
        with torch.autocast(windows.device.type, torch.bfloat16, windows.is_cuda, False):
            x = self.bytes(windows[:, :-1]) + self.places
            x = x.bfloat16() if x.is_cuda else x
            for block in self.blocks:
                x = block(x)
            logits = self.head(normalised(x))
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def normalised(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6)


@dataclass
class Run:
    activation: str
    recipe: str
    steps: int
    seed: int
    rate: float
    curve: list[tuple[int, float]] = field(default_factory=list)  # Steps and held-out loss.

    @property
    def loss(self) -> float:
        return self.curve[-1][1] if math.isfinite(self.curve[-1][1]) else math.inf

    def __str__(self) -> str:
        return f"{self.recipe}, {self.steps} steps, rate {self.rate:g}, seed {self.seed}"


def phases(recipe: str) -> list[tuple[str, float]]:
    parts = (part.partition(":") for part in recipe.split(","))
    found = [(thinly.Recipe(operand=name).operand, float(share or 1)) for name, _, share in parts]
    if not math.isclose(sum(share for _, share in found), 1) or min(s for _, s in found) <= 0:
        raise ValueError(f"the shares of {recipe} must be positive and add up to 1")
    return found


def convert(model: nn.Module, operand: str) -> None:
    """Everything but the head is in FP8. With sparse activations, only the MLPs take MVUE."""
    thinly.sparsify(model, thinly.Recipe(fp8=True, operand=DENSE), exclude="head")
    if operand != DENSE:
        recipe = thinly.Recipe(weight_grad="mvue", fp8=True, operand=operand)
        layers = thinly.mlp_layers if operand == "activations" else None
        thinly.sparsify(model, recipe, include=layers, exclude="head", fuse=True)


def load_batches(options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Training and held-out windows, each shuffled and cut into batches. They share no file."""
    files = sorted((options.data or Path(torch.__file__).parents[1]).rglob("*.py"))
    order = torch.Generator().manual_seed(0)
    files = [files[i] for i in torch.randperm(len(files), generator=order).tolist()]
    batch_bytes = options.batch * (options.context + 1)
    parts = []
    for batches in (min(HELD_OUT_BATCHES, options.steps), options.steps):
        text = bytearray()
        while files and len(text) < batches * batch_bytes:
            text += files.pop().read_bytes()[:60_000]
        if len(text) < batch_bytes:
            raise SystemExit("there is too little text: give --data a larger folder of .py files")
        usable = min(len(text) // batch_bytes, batches) * batch_bytes
        windows = torch.frombuffer(text, dtype=torch.uint8)[:usable].view(-1, options.context + 1)
        shuffled = windows[torch.randperm(len(windows), generator=order)]
        parts.append(shuffled.unflatten(0, (-1, options.batch)).to(options.device))
    return parts[1], parts[0]


def training(
    run: Run, options: argparse.Namespace, batches: Tensor, held_out: Tensor
) -> Iterator[None]:
    """Yields after it has queued each step. On a GPU a whole step is one CUDA graph."""
    on_gpu = batches.is_cuda
    torch.manual_seed(run.seed)
    with batches.device:
        model, rate = Gpt(options, run.activation), torch.zeros(())
        order = torch.randperm(max(len(batches), run.steps))[: run.steps] % len(batches)
        done, index = torch.arange(run.steps) / run.steps, torch.zeros(1, dtype=torch.long)
    rates = run.rate * torch.minimum(0.01 + 20 * done, 2.5 * (1 - done)).clamp(max=1)
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=on_gpu
    )
    thinly.masked_decay(model, optimizer)

    def step() -> None:
        rate.copy_(rates[index][0])
        optimizer.zero_grad()
        model(batches[order[index]][0]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        index.add_(1)

    scores, graphs, start, share_done = [], [], 0, 0.0
    for operand, share in phases(run.recipe):
        convert(model, operand)
        advance, share_done = step, share_done + share
        for count in range(start + 1, round(share_done * run.steps) + 1):
            if on_gpu and count == start + 3:
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(graphs[-1], stream=torch.cuda.current_stream()):
                    step()
                advance = graphs[-1].replay
            advance()
            if count == run.steps or count % math.ceil(run.steps / SCORES_PER_RUN) == 0:
                # Only a run's end is compared, so the points on the way take less of the text.
                parts = held_out.split(SCORED_AT_ONCE)[: None if count == run.steps else 1]
                with torch.no_grad():
                    total = sum(len(part) * model(part.flatten(0, 1)) for part in parts)
                scores.append((count, total / sum(map(len, parts))))
            yield
        start = round(share_done * run.steps)
    # The host waits for the losses only once the other runs' last steps are queued too.
    for _ in range(run.steps, options.steps):
        yield
    run.curve = [(count, round(float(loss), 5)) for count, loss in scores]
    print(f"{run.activation}, {run}: held-out loss {run.loss:.4f}", flush=True)


def train_together(runs: list[Run], options: argparse.Namespace, *data: Tensor) -> list[Run]:
    """One narrow model cannot fill a GPU, so there each run has a stream, and random numbers."""
    trainings = [training(run, options, *data) for run in runs]
    if options.device.type != "cuda":
        for steps in trainings:
            list(steps)
        return runs
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    active = {steps: (torch.cuda.Stream(), generator.clone_state()) for steps in trainings}
    torch.cuda.synchronize()
    while active:
        for steps, (stream, state) in list(active.items()):
            generator.graphsafe_set_state(state)
            with torch.cuda.stream(stream):
                if next(steps, "ended"):
                    del active[steps]
    return runs


def figures(runs: list[Run]) -> Iterator[Amount]:
    """From one activation's runs: the sweep, which has seed 0, and each recipe with each seed."""
    steps, fewer = max(run.steps for run in runs), min(run.steps for run in runs)

    def losses(recipe: str, length: int) -> list[float]:
        return [r.loss for r in runs if r.seed and (r.recipe, r.steps) == (recipe, length)]

    dense = losses(DENSE, steps)
    yield Amount("learning rate", runs[-1].rate)
    yield Amount("seeds", len(dense))
    yield Amount("loss between the dense seeds", max(dense) - min(dense))
    # Loss falls by about the same for each factor of steps.
    falls = [short - whole for short, whole in zip(losses(DENSE, fewer), dense, strict=True)]
    fall = fmean(falls)
    for recipe in dict.fromkeys(run.recipe for run in runs if run.recipe != DENSE):
        behind = [ours - theirs for ours, theirs in zip(losses(recipe, steps), dense, strict=False)]
        if not abs(fmean(behind)) < 3 * fall < math.inf:
            print(f"{recipe} ended too far from dense's loss to tell the steps that it needs.")
            continue
        power = fmean(behind) / fall
        needed = (steps / fewer) ** power
        limit = LIMITS.get(runs[0].activation) if recipe == "activations" else None
        yield Amount(f"{recipe}: steps needed", needed, "x", limit)
        if len(behind) > 1:
            # A seed moves both the loss to make up and what a step is worth.
            spread = stdev(b - power * f for b, f in zip(behind, falls, strict=False))
            error = needed * math.log(steps / fewer) * spread / fall / math.sqrt(len(behind))
            yield Amount(f"{recipe}: standard error", error, "x")


def command_of(options: argparse.Namespace) -> str:
    words = ["python", "examples/train_gpt.py"]
    for name in (*SIZES, "activations", "rates", *["recipes"] * (options.recipes != RECIPES)):
        value = getattr(options, name)
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words + (["--data", "FOLDER"] if options.data else []))


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    figure = Figure(figsize=(6 * len(runs), 4.5), layout="constrained")
    for axes, (activation, every) in zip(
        figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True
    ):
        shown = [run for run in every if run.seed == 1 and run.steps == every[0].steps]
        for run in shown:
            axes.plot(*zip(*run.curve[1:-1], strict=True), label=run.recipe, linewidth=1)
        axes.set(title=activation, xlabel="steps", ylabel="held-out loss, nats per byte")
        axes.legend()
    figure.savefig(path, dpi=110)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--activations", nargs="+", choices=[*LIMITS, "gelu"], default=[*LIMITS])
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 2e-3, 4e-3])
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--data", type=Path, help="a folder of .py files")
    parser.add_argument(
        "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--plot", type=Path, default="thinly-gpt.png")
    parser.add_argument("--json", type=Path, help="the results file")
    options = parser.parse_args()
    if options.width % HEAD_WIDTH or min(getattr(options, name) for name in SIZES) < 1:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_WIDTH}")
    if options.steps < SCORES_PER_RUN:
        parser.error(f"--steps must be at least {SCORES_PER_RUN}")
    options.recipes = [recipe for recipe in dict.fromkeys(options.recipes) if recipe != DENSE]
    try:
        for recipe in options.recipes:
            phases(recipe)
    except ValueError as error:
        parser.error(str(error))
    return options


def main() -> None:
    options = parse()
    results, began = ResultsFile(options.json), time.perf_counter()
    if options.device.index is not None and options.device.type == "cuda":
        torch.cuda.set_device(options.device)
    data = load_batches(options)
    wanted = [(name, rate) for name in options.activations for rate in options.rates]
    sweep = [Run(name, DENSE, options.steps, 0, rate) for name, rate in wanted]
    train_together(sweep, options, *data)
    runs = {name: [run for run in sweep if run.activation == name] for name in options.activations}
    best = {name: min(tried, key=lambda run: run.loss) for name, tried in runs.items()}

    recipes = dict.fromkeys(runs, options.recipes)

    # The figures are recorded after each seed, so a run that is cut short keeps most of its work.
    for seed in range(1, options.seeds + 1):
        for name, own in runs.items():
            dense = replace(best[name], seed=seed)
            batch = [dense, replace(dense, steps=round(SHORTER * options.steps))]
            batch += [replace(dense, recipe=recipe) for recipe in recipes[name]]
            own += train_together(batch, options, *data)
            parameters = sum(parameter.numel() for parameter in Gpt(options, name).parameters())
            tokens = options.steps * options.batch * options.context
            amounts = [Amount("tokens for each parameter", tokens / parameters), *figures(own)]
            if seed > 1:
                far = {amount.name for amount in amounts if amount.value > FAR_BEHIND}
                recipes[name] = [r for r in recipes[name] if f"{r}: steps needed" not in far]
            curves = {str(run): [list(point) for point in run.curve] for run in own}
            suite = f"time-to-loss, width {options.width} with {name}"
            command = command_of(argparse.Namespace(**vars(options) | {"seeds": seed}))
            seconds = time.perf_counter() - began
            results.record(suite, options.device, command, seconds, amounts, curves)
            for amount in amounts if seed == options.seeds else ():
                print(f"{name}: {amount.name:55} {amount.outcome}")
    plot(runs, options.plot)
    print(
        f"The plot is in {options.plot}, and the figures in {options.json or 'the results file'}."
    )


if __name__ == "__main__":
    main()
