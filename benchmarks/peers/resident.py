"""A peer whose process stays, so that it compiles once and then takes turns with the rest."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any


class Resident:
    """Runs `python ARGUMENTS`, which needs the package `needs`.

    The process prints a line when it has compiled, and then answers each line with milliseconds.
    """

    def __init__(self, needs: str, *arguments: str) -> None:
        self._needs, self._arguments = needs, arguments
        self._process: Any = None
        self._compiled, self._lock = False, threading.Lock()

    def start(self) -> Callable[[], None]:
        """Starts the process if it can, and returns what waits until it has compiled."""
        if not self._process and importlib.util.find_spec(self._needs):
            self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115  A pipe would fill up.
            self._process = subprocess.Popen(
                [sys.executable, *self._arguments],
                cwd=Path(__file__).parents[2],
                # Several compile side by side, and each would start a worker for every core.
                env={"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                text=True,
            )
            weakref.finalize(self, _end, self._process, self._errors)
        return self._wait

    def milliseconds(self, request: object) -> float:
        self.start()()
        if not self._process:
            raise NotImplementedError(f"{self._needs} is not installed")
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{request}\n".encode())
        if answer := self._process.stdout.readline():
            return float(answer)
        self._process.wait()
        self._errors.seek(0)
        raise RuntimeError(self._errors.read()[-450:])

    def _wait(self) -> None:
        with self._lock:
            if self._process and not self._compiled:
                self._process.stdout.readline()
                self._compiled = True


def _end(process: subprocess.Popen[str], errors: IO[str]) -> None:
    with process, errors:
        process.kill()
