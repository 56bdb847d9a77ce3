"""Runs nvcc, and fails if a kernel of matrix products spills more registers than it is allowed.

Such kernels live at the limit of the register file, and a spill in a main loop costs far more
than its few bytes suggest. CMake puts this script before nvcc when JAXOPS_CHECK_SPILLS is set.
"""

import re
import subprocess
import sys
from pathlib import Path

CHECKED = ("attention/", "products/", "tiles/")  # folders under cuda/
# The bytes of spill stores allowed to any one kernel of a file, with the pinned nvcc. Others get 0.
ALLOWED: dict[str, int] = {}

_SPILL = re.compile(
    r"^ptxas warning\s*: Registers are spilled to local memory in function '(\w+)', "
    r"(\d+) bytes spill stores.*\n?",
    re.MULTILINE,
)


def main(command: list[str]) -> int:
    """Runs a compiler's command line, and returns the exit status for the build."""
    source = next((word for word in command if word.endswith(".cu")), "").rpartition("/cuda/")[2]
    if not source.startswith(CHECKED):
        return subprocess.call(command)
    run = subprocess.run([*command, "-Xptxas=--warn-on-spills"], stderr=subprocess.PIPE, text=True)
    sys.stderr.write(_SPILL.sub("", run.stderr))
    allowed = ALLOWED.get(source, 0)
    excess = [(name, size) for name, size in _SPILL.findall(run.stderr) if int(size) > allowed]
    for name, size in excess:
        print(f"cuda/{source} may spill {allowed} bytes, got {size} in {name}.", file=sys.stderr)
    if excess:
        print(f"Free some registers, or time it and raise ALLOWED in {__file__}.", file=sys.stderr)
        Path(command[command.index("-o") + 1]).unlink(missing_ok=True)
    return run.returncode or bool(excess)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
