"""Naming the card or the processor that a timing was taken on."""

import contextlib
import platform
from pathlib import Path

import torch

# A virtual machine hides its processor's full name. These are x86 families and models.
_CORES = {
    ("6", "106"): "Ice Lake",
    ("6", "143"): "Sapphire Rapids",
    ("6", "173"): "Granite Rapids",
    ("6", "207"): "Emerald Rapids",
    ("23", "49"): "Zen 2",
    ("25", "1"): "Zen 3",
    ("25", "17"): "Zen 4",
    ("26", "2"): "Zen 5",
}


def processor_name() -> str:
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            fields.setdefault(name.strip(), value.strip())
    name = fields.get("model name", platform.machine()).replace("(R)", "")
    if "cpu family" not in fields:
        return name
    model = fields["cpu family"], fields.get("model", "unknown")
    return f"{name} ({_CORES.get(model, 'family {}, model {}'.format(*model))})"


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()}, {torch.get_num_threads()} threads"
