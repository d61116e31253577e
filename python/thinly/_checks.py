"""Argument checks that several operations share. `who` names the operation or the layer."""

from collections.abc import Collection

import torch

from thinly._library import DTYPES


def check_choice(who: str, what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{who}: unknown {what} {value!r}; use one of {', '.join(map(repr, choices))}")


def check_tensor(who: str, what: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{who}: {what} must be a torch.Tensor, not {type(value).__name__}")


def check_numbers(who: str, what: str, tensor: torch.Tensor) -> None:
    """Checks for a dtype and a device that thinly computes in."""
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"{who}: {what} is {tensor.dtype}; convert it to float32, bfloat16 or float16"
        )
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{who}: {what} is on {tensor.device}; move it to the CPU or a CUDA GPU")
    if tensor.is_cuda and tensor.dtype is torch.float64:
        raise TypeError(
            f"{who}: {what} is float64, which runs only on the CPU; "
            "move it there, or convert it to float32"
        )


def check_matrix(who: str, what: str, matrix: torch.Tensor) -> None:
    check_tensor(who, what, matrix)
    if matrix.layout is not torch.strided:
        raise TypeError(f"{who}: {what} has layout {matrix.layout}; call to_dense() on it first")
    if matrix.dim() != 2:
        raise ValueError(
            f"{who}: {what} has shape {tuple(matrix.shape)}; reshape it to two dimensions"
        )
    check_numbers(who, what, matrix)


def check_same_device(
    who: str, what: str, tensor: torch.Tensor, other_what: str, other: torch.Tensor
) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{who}: {what} is on {tensor.device}, but {other_what} is on {other.device}; "
            "move one with .to()"
        )
