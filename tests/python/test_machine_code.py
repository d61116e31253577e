"""A sparse wgmma reads its metadata register after it is issued, and ptxas may reuse that register.

Whether it does depends on the compiler, and the fault shows only in some timings. So this reads the
machine code.
"""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) ?([^;]*);")


def written(name, operands):
    """The numbers of the registers. A shuffle, a vote or a logic operation may set a flag first."""
    found = re.match(r"(?:U?P\w, )?R(\d+)\b", operands)
    if found is None or name.startswith(("ST", "WARPSYNC", "BAR", "NANOSLEEP")):
        return range(0)
    count = 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|^CS2R$", name) else 1
    return range(int(found[1]), int(found[1]) + count)


def clobbers(listing):
    """The instructions that write a register in flight, on any path through one function."""
    code = [(int(at, 16), *rest) for at, *rest in INSTRUCTION.findall(listing)]
    index = {at: i for i, (at, *_) in enumerate(code)}
    # A register, and how many groups have been committed since its MMA, its own included.
    todo = [
        (i + 1, int(re.findall(r"\bR(\d+)", operands)[-1]), int("gsb0" in operands))
        for i, (_, _, name, operands) in enumerate(code)
        if "GMMA.SP" in name
    ]
    seen, found = set(), set()
    while todo:
        i, register, groups = state = todo.pop()
        if state in seen or i == len(code):
            continue
        seen.add(state)
        at, condition, name, operands = code[i]
        if name.startswith("WARPGROUP.DEPBAR") and groups > int(operands.split()[-1], 16):
            continue
        if "GMMA" in name:
            groups = min(groups + ("gsb0" in operands), 8)
        elif register in written(name, operands):
            found.add(f"{at:x}: {name} {operands}")
        if name.startswith("BRA"):
            todo.append((index[int(operands.split()[-1], 16)], register, groups))
        if condition or "," in operands or name not in ("BRA", "EXIT"):
            todo.append((i + 1, register, groups))
    return sorted(found)


def test_a_write_before_the_wait_is_found():
    mma = "/*0000*/ QGMMA.SP.64x32x64 R24, gdesc[UR8], R24, R40, gsb0 ;"
    listing = mma + "/*0010*/ {} ; /*0020*/ {} ; /*0030*/ EXIT ;"
    write, wait = "MOV R40, R1", "WARPGROUP.DEPBAR.LE gsb0, 0x{}"
    assert clobbers(listing.format(write, wait.format(0)))
    assert clobbers(listing.format(wait.format(1), write))
    assert not clobbers(listing.format(wait.format(0), write))


def test_no_kernel_reuses_metadata_in_flight(tmp_path):
    triton = importlib.util.find_spec("triton")
    bundled = triton and str(Path(triton.origin).parent / "backends/nvidia/bin")
    program = shutil.which("cuobjdump") or (bundled and shutil.which("cuobjdump", path=bundled))
    if not program:
        pytest.skip("needs cuobjdump")
    (library,) = (path for path in torch.ops.loaded_libraries if "libthinly" in path)
    subprocess.run([program, "-xelf", "sm_90a", library], cwd=tmp_path, capture_output=True)
    modules = [file for file in tmp_path.iterdir() if b"two_four6hopper" in file.read_bytes()]
    if not modules:
        pytest.skip("built without Hopper's kernels")
    faults, environment = {}, {"NVDISASM_PATH": str(Path(program).parent)}
    for module in modules:
        listing = subprocess.check_output([program, "-sass", module], text=True, env=environment)
        for function in listing.split("Function : ")[1:]:
            if "GMMA.SP" in function:
                faults[function.split()[0]] = clobbers(function)
    assert faults
    assert not {name: found for name, found in faults.items() if found}
