"""Trains a sparse model on several ranks, and resumes from its last checkpoint.

    torchrun --nproc-per-node 2 examples/train_distributed.py --steps 100
    torchrun --nproc-per-node 4 examples/train_distributed.py --steps 200  # goes on from step 100

Each rank takes a GPU if there are enough, and else the CPU. The first layer of each block has
a fixed pattern, and the second chooses a 2:4 mask at every step. Every rank must see `--folder`.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thinly

WIDTH, HIDDEN, DEPTH, BATCH = 64, 256, 2, 240
SAVE_EVERY = 50


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(x)))


def build() -> nn.Sequential:
    return nn.Sequential(*(Block() for _ in range(DEPTH)))


def starting_model(path: Path, device: torch.device) -> nn.Sequential:
    """One rank converts the model, once. Every run loads it, and so has the checkpoints' shapes."""
    if dist.get_rank() == 0 and not path.exists():
        torch.manual_seed(0)
        model = build()
        thinly.prune(model, thinly.Magnitude(0.8), include="*.up")
        thinly.sparsify(model, include="*.down")
        thinly.save(model, path)
    dist.barrier()
    with torch.device("meta"):
        model = build()
    thinly.load(model, path, device=device)
    return model


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Returns the number of steps already taken. Only a finished checkpoint has `.metadata`."""
    steps = [
        int(file.parent.name.removeprefix("step-")) for file in folder.glob("step-*/.metadata")
    ]
    if not steps:
        return 0
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, checkpoint_id=folder / f"step-{max(steps)}")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return max(steps)


def train(steps: int, folder: Path, ddp: bool, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model: nn.Module = starting_model(folder / "start.safetensors", device)
    if ddp:
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device.type, (ranks,))
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    for step in range(resume(model, optimizer, folder) + 1, steps + 1):
        # The batch and its loss depend on the step alone, not on the number of ranks.
        batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
        x = batch.tensor_split(ranks)[rank].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.mse_loss(model(x), x + x.roll(1, 1).tanh(), reduction="sum") / batch.numel()
        (loss * ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0 or step == steps:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save(
                {"model": weights, "optimizer": moments}, checkpoint_id=folder / f"step-{step}"
            )
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}: loss {total:.4f} on {ranks} ranks")

    # FSDP2 needs every rank to gather the weights. Under DDP each has them all.
    if not ddp or rank == 0:
        thinly.save(model, folder / "trained.safetensors")


def main(
    steps: int = typer.Option(100, min=1),
    folder: Path = Path("thinly-run"),
    ddp: bool = typer.Option(False, "--ddp", help="Use DDP in place of FSDP2."),
) -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start it with torchrun: torchrun --nproc-per-node 2 {__file__}")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(steps, folder, ddp, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
