"""Runs nvcc, and fails if a kernel of matrix products spills more registers than it is allowed.

Such kernels live at the limit of the register file, and a spill in a main loop costs far more
than its few bytes suggest. CMake puts this script before nvcc when JAXOPS_CHECK_SPILLS is set.
"""

import re
import subprocess
import sys
from pathlib import Path

CHECKED = ("attention/", "products/", "tiles/")  # folders under cuda/
# The bytes of spill stores allowed with the pinned nvcc, by file and by a part of the kernel's
# mangled name. Others get 0. On Hopper, ExtrasE1 has dropout and ExtrasE2 takes any call.
ALLOWED = {
    "attention/decode.cu": {"decode_kernel": 20},
    "attention/sm80/forward.cu": {"forward_kernel": 32},
    "attention/sm80/backward.cu": {"backward_kernel": 92, "Li64ELi64ELi64E": 252},
    "attention/sm90/forward.cu": {"ExtrasE2": 120},
    "attention/sm90/backward.cu": {"ExtrasE1": 48, "ExtrasE2": 92},
    "attention/sm90/backward_wide.cu": {"ExtrasE2": 160},
    "products/lora.cu": {"Li64E": 16},
}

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
    excess = False
    for name, size in _SPILL.findall(run.stderr):
        allowed = max((n for part, n in ALLOWED.get(source, {}).items() if part in name), default=0)
        if int(size) > allowed:
            print(
                f"cuda/{source} may spill {allowed} bytes, got {size} in {name}.", file=sys.stderr
            )
            excess = True
    if excess:
        print(f"Free some registers, or time it and raise ALLOWED in {__file__}.", file=sys.stderr)
        Path(command[command.index("-o") + 1]).unlink(missing_ok=True)
    return run.returncode or excess


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
