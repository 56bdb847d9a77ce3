"""Peers that need a process of their own.

Those for attention read a JSON list of problems from stdin, and print a line of milliseconds for
each.
"""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.peers.problem import Problem

RUNS = 7


def read_problems() -> list[Problem]:
    return [Problem(*fields) for fields in json.load(sys.stdin)]


def milliseconds(peer: str, problem: Problem, problems: tuple[Problem, ...]) -> float:
    """A peer's time for one of `problems`. The first call times them all, with every peer."""
    results = _time_all(problems)
    if peer not in results:
        raise NotImplementedError("PyTorch is not installed")
    times, errors = results[peer]
    if problem not in times:
        raise RuntimeError(errors[-450:])
    return times[problem]


@functools.cache
def _time_all(problems: tuple[Problem, ...]) -> dict[str, tuple[dict[Problem, float], str]]:
    jobs = {"cudnn_dropout": [problem for problem in problems if problem.rate]}
    plain = [problem for problem in problems if problem == Problem(*problem[:7])]
    if plain and importlib.util.find_spec("torch"):
        jobs["flash_attention"] = plain
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # cuDNN's dropout aborts the process inside a CUDA graph.
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer=".strip(),
    }
    # The processes import side by side. Each uses the GPU only once it is given its problems.
    processes = {
        peer: subprocess.Popen(
            [sys.executable, "-m", f"{__name__}.{peer}"],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for peer in jobs
    }
    results = {}
    for peer, process in processes.items():
        output, errors = process.communicate(json.dumps(jobs[peer]))
        results[peer] = dict(zip(jobs[peer], map(float, output.split()), strict=False)), errors
    return results
