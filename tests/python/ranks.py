"""Runs a function on two gloo ranks over loopback."""

import datetime
import os

import torch
import torch.distributed as dist


def on_two_ranks(function, folder):
    # These imports take longer than most tests, so one server makes them for every rank.
    torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    arguments = (function, str(folder / "rendezvous"))
    torch.multiprocessing.start_processes(_enter, arguments, 2, start_method="forkserver")


def _enter(rank, function, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, 2, rank)
    try:
        function(rank)
        dist.barrier()
    finally:
        dist.destroy_process_group()
