"""Runs programs on four devices, in processes of their own, and brings their results back.

With four GPUs, one process has them all. With fewer, four processes share them, each as one
device of the mesh. They talk over the loopback interface, and no other.
"""

import argparse
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax

from tests.devices import decoder, ops
from tests.devices.programs import DEVICES
from tests.devices.table import CASES
from tests.helpers import ROOT

# The groups run side by side.
GROUPS = [
    ["ops-Explicit", "ops-shard_map", *(f"{layout}-Explicit" for layout in decoder.LAYOUTS)],
    ["ops-Auto", "ops-pmap", *(f"{layout}-Auto" for layout in decoder.LAYOUTS), "data-pmap"],
]
# The programs whose single-device results serve for all.
REFERENCES = ["ops-Auto", "data-Auto", "data-pmap"]
TIMEOUT = 600

# Tuning XLA's own products would take most of the time.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false --xla_gpu_enable_triton_gemm=false"
)
NCCL = dict(
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    NCCL_P2P_DISABLE="1",
    NCCL_SHM_DISABLE="1",
    NCCL_NVLS_ENABLE="0",
    NCCL_RAS_ENABLE="0",
)


def program(name):
    kind, mode = name.split("-")
    return ops.program(mode, CASES) if kind == "ops" else decoder.program(mode, kind)


def load_shards(folder, name):
    """What each device computed."""
    files = [folder / f"{name}.{place}" for place in range(DEVICES)]
    assert all(file.exists() for file in files), f"{name} did not finish"
    return [pickle.loads(file.read_bytes()) for file in files]


def load_whole(folder, name):
    """What one device computes alone."""
    name = "ops-Auto" if name.startswith("ops") else "data-pmap" if "pmap" in name else "data-Auto"
    return pickle.loads((folder / f"{name}.whole").read_bytes())


def launch(folder, gpus):
    """Fills the folder with results. Without a GPU, CPU devices stand in. Returns exit codes."""
    count = DEVICES if 0 < gpus < DEVICES else 1
    environment = os.environ | dict(
        XLA_FLAGS=f"{XLA_FLAGS} {os.getenv('XLA_FLAGS', '')}",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        JAX_PLATFORMS="cuda" if gpus else "cpu",
        JAX_NUM_CPU_DEVICES=str(DEVICES // count),
        JAXOPS_PRODUCT_KERNELS="all",
    )
    processes = []
    for group in range(len(GROUPS)):
        address = free_address()
        for rank in range(count):
            command = [sys.executable, "-X", "faulthandler", "-m", __name__, folder, f"{group}"]
            own = {}
            if count > 1:
                command += [f"--rank={rank}", f"--gpu={rank % gpus}", f"--address={address}"]
                # NCCL refuses two ranks on one GPU of one host, so each poses as a host.
                own = NCCL | dict(NCCL_HOSTID=f"rank{rank}")
            processes.append(subprocess.Popen(command, cwd=ROOT, env=environment | own))
    return wait(processes)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "{}:{}".format(*server.getsockname())


def wait(processes):
    """The peers of a rank that has failed would wait for it for ever."""
    deadline = time.monotonic() + TIMEOUT
    try:
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("group", type=int)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--gpu", type=int)
    parser.add_argument("--address")
    args = parser.parse_args()
    if args.address:
        jax.distributed.initialize(
            args.address,
            DEVICES,
            args.rank,
            [args.gpu],
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.address,
        )

    def save(name, tree):
        (args.folder / name).write_bytes(pickle.dumps(tree))

    if args.group == 0:
        for name in REFERENCES[jax.process_index() :: jax.process_count()]:
            whole = program(name)
            save(f"{name}.whole", jax.device_get(jax.jit(whole.whole)(*whole.args)))
    for name in GROUPS[args.group]:
        for place, results in program(name).run(jax.devices()[:DEVICES]).items():
            save(f"{name}.{place}", results)


if __name__ == "__main__":
    main()
