"""One training run of the demo."""

import math
import statistics
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_HELD_OUT_BATCHES = 4


@dataclass(frozen=True)
class Size:
    width: int
    depth: int
    context: int
    batch: int
    steps: int
    learning_rate: float


# On a GPU, wide enough that the products take most of a step.
SIZES = {"cpu": Size(128, 2, 64, 16, 400, 2e-3), "cuda": Size(2048, 3, 128, 128, 300, 3e-4)}


class Run:
    """Every run draws the same batches, so two differ only by their models."""

    def __init__(self, model: nn.Module, size: Size, train: Tensor, held_out: Tensor) -> None:
        self.model, self.size, self.train, self.held_out = model, size, train, held_out
        self.optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
        self.draws = torch.Generator(train.device).manual_seed(1)
        self.step_seconds: list[float] = []
        self.curve: list[tuple[int, float, float]] = []  # Steps, seconds, held-out loss.

    @property
    def loss(self) -> float:
        return self.curve[-1][2]

    @property
    def step_time(self) -> float:
        return statistics.median(self.step_seconds)

    def advance(self, steps: int) -> None:
        """Trains for some steps, timing each, and then scores the held-out text."""
        for _ in range(steps):
            done = len(self.step_seconds) / self.size.steps
            schedule = min(0.02 + 10 * done, 0.55 + 0.45 * math.cos(math.pi * done))
            self.optimizer.param_groups[0]["lr"] = self.size.learning_rate * schedule
            began = time.perf_counter()
            loss = self._loss_on(self.train, self.draws)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            loss.item()  # Waits for the device.
            self.step_seconds.append(time.perf_counter() - began)
        draws = torch.Generator(self.train.device).manual_seed(2)
        with torch.no_grad():
            losses = [self._loss_on(self.held_out, draws).item() for _ in range(_HELD_OUT_BATCHES)]
        # The median, so that the run that goes first does not pay for the device's start-up.
        count = len(self.step_seconds)
        self.curve.append((count, count * self.step_time, statistics.fmean(losses)))

    def _loss_on(self, text: Tensor, draws: torch.Generator) -> Tensor:
        device, context = text.device, self.size.context
        shape = (self.size.batch, 1)
        starts = torch.randint(len(text) - context, shape, generator=draws, device=device)
        with self.precision():
            return self.model(text[starts + torch.arange(context + 1, device=device)].long())

    def precision(self) -> torch.autocast:
        return torch.autocast(self.train.device.type, torch.bfloat16, enabled=self.train.is_cuda)
