"""2:4 training as a user's own format, put into DINOv2 without editing the model.

Times a training step six ways: dense, with swapped layers and with the registered format, each
eager and under torch.compile. Needs transformers.

    python examples/custom_format.py
    python examples/custom_format.py --model facebook/dinov2-small --batch 2
    python examples/custom_format.py --random large
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import thinly
from thinly import extend, ops


class TiledWeight:
    """The format. It holds a dense weight, from which each product chooses a new 2:4 mask."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    def to_dense(self) -> Tensor:
        return self.data

    def add_(self, other: Tensor, alpha: float = 1) -> None:
        self.data.add_(other, alpha=alpha)


class Tiling:
    """The sparsifier. It drops nothing yet, so a pruned weight can grow back."""


@extend.register_sparsifier_implementation(sparsifier=Tiling, inp=Tensor, out=TiledWeight)
def to_tiled_weight(sparsifier: Tiling, tensor: Tensor, grad_fmt: Any = None) -> Tensor:
    return extend.SparseTensorWrapper.wrapped_from_dense(TiledWeight(tensor), tensor, grad_fmt)


@extend.register_fwd_op_impl(operator=F.linear, inp=(Tensor, TiledWeight, Tensor), out=None)
def linear_forward(ctx: Any, inputs: Any, output_sparsifiers: Any) -> Tensor:
    x, weight, bias = inputs
    sparse = ops.tile(weight.wrapped_tensor.data)
    ctx.save_for_backward(x, sparse)
    return F.linear(x, sparse, bias)


@extend.register_bwd_op_impl(operator=F.linear, inp=(Tensor, TiledWeight, Tensor))
def linear_backward(ctx: Any, grad_outputs: Any, input_sparsifiers: Any) -> tuple[Any, ...]:
    (grad,), (x, sparse) = grad_outputs, ctx.saved_tensors
    for_input, for_weight, for_bias = ctx.needs_input_grad
    tokens = grad.reshape(-1, grad.shape[-1])
    return (
        grad @ sparse if for_input else None,
        tokens.t() @ x.reshape(-1, x.shape[-1]) if for_weight else None,
        tokens.sum(0) if for_bias else None,
    )


def with_registered_format(model: nn.Module) -> nn.Module:
    builder = extend.SparsityBuilder()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            builder.set_weight(f"{name}.weight", Tiling(), out_format=TiledWeight)
    return builder.get_sparse_model(model)


def with_swapped_layers(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, thinly.SemiSparseLinear.from_dense(module))
    return model


WAYS = {
    "dense": copy.deepcopy,
    "swapped layers": with_swapped_layers,
    "registered format": with_registered_format,
}
# Width, blocks and heads.
SIZES = {"tiny": (32, 2, 2), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}


def load(name: str, random_size: str | None, device: torch.device) -> nn.Module:
    from transformers import Dinov2Config, Dinov2Model

    if random_size is None:
        return Dinov2Model.from_pretrained(name).to(device)
    width, blocks, heads = SIZES[random_size]
    config = Dinov2Config(
        hidden_size=width, num_hidden_layers=blocks, num_attention_heads=heads, image_size=518
    )
    with device:
        return Dinov2Model(config)


def compile_blocks(model: Any, backend: str) -> nn.Module:
    """The blocks share their code, so the first is compiled and the others reuse it."""
    # A back end of its own keeps this model from running another's code, graph breaks and all.
    own_backend = functools.partial(torch._dynamo.lookup_backend(backend))
    for block in model.encoder.layer:
        block.compile(backend=own_backend, dynamic=False)
    return model


def training_step(model: nn.Module, images: Tensor, grad: Tensor) -> Callable[[], Tensor]:
    # torch batches an optimizer's work by default only where every parameter is a plain tensor.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9, foreach=images.is_cuda)

    def step() -> Tensor:
        hidden = model(images).last_hidden_state
        hidden.backward(grad)
        optimizer.step()
        optimizer.zero_grad()
        return hidden.detach()

    return step


def milliseconds(step: Callable[[], Tensor], count: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return 1e3 * (time.perf_counter() - began) / count


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="facebook/dinov2-large", help="a name or a folder")
    source.add_argument("--random", choices=SIZES, help="random weights of this size instead")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help="images per step: 32 on a GPU, 2 on the CPU")
    parser.add_argument("--pixels", type=int, default=224, help="the side of an image")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each of the six")
    parser.add_argument("--steps", type=int, default=4, help="steps in a turn")
    parser.add_argument("--backend", default="inductor", help="torch.compile's back end")
    options = parser.parse_args(argv)
    for name in ("batch", "pixels", "rounds", "steps"):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    device = torch.device(options.device)
    dtype, batch = (torch.float16, 32) if device.type == "cuda" else (torch.float32, 2)
    torch.manual_seed(0)
    model = load(options.model, options.random, device).to(dtype).train()
    shape = (options.batch or batch, 3, options.pixels, options.pixels)
    images = torch.randn(shape, device=device, dtype=dtype)

    with torch.no_grad():
        twin = with_swapped_layers(model)
        thinly.densify(twin)
        dense, masked = (m(images).last_hidden_state.float() for m in (model, twin))
    # The usual loss for a benchmark, a squared mean, underflows in fp16 and zeroes the gradients.
    grad = (1e-3 * torch.randn_like(dense)).to(dtype)

    steps, errors = {}, {}
    for mode in ("eager", "compiled"):
        for way, convert in WAYS.items():
            began, converted = time.perf_counter(), convert(model)
            if mode == "compiled":
                compile_blocks(converted, options.backend)
            steps[way, mode] = training_step(converted, images, grad)
            expected = dense if way == "dense" else masked
            errors[way, mode] = float((steps[way, mode]() - expected).norm() / expected.norm())
            if not errors[way, mode] < 0.05:
                raise SystemExit(f"{way}, {mode}: the output is off by {errors[way, mode]:.2g}")
            steps[way, mode]()
            print(f"{way}, {mode}: ready in {time.perf_counter() - began:.0f} s", flush=True)

    # They take turns, because the speed of the host and of a GPU drifts.
    turns = [
        {key: milliseconds(step, options.steps, device) for key, step in steps.items()}
        for _ in range(options.rounds)
    ]
    times = {key: statistics.median(turn[key] for turn in turns) for key in steps}
    print(f"\n{'':30}{'ms per step':>12}{'over dense':>12}{'output error':>14}")
    for (way, mode), taken in times.items():
        speedup = times["dense", mode] / taken
        print(f"{f'{way}, {mode}':30}{taken:12.1f}{speedup:11.2f}x{errors[way, mode]:14.1e}")


if __name__ == "__main__":
    main()
