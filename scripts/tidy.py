"""Runs clang-tidy once on each host C++ file of a build: `python scripts/tidy.py BUILD`."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Older versions check the system's headers too, and take three times as long.
PROGRAM = "clang-tidy-22"


def main(build: Path) -> int:
    commands = json.loads((build / "compile_commands.json").read_text())
    # A CPU kernel is listed once for each instruction set, and one of them is enough.
    once = {entry["file"]: entry for entry in commands if entry["file"].endswith(".cpp")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(once.values())))

        def fails(file: str) -> bool:
            command = [PROGRAM, "--quiet", "-p", folder, file]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode != 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            failures = sum(pool.map(fails, once))
    print(f"clang-tidy: {len(once)} files, {failures} with findings")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
