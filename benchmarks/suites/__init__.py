"""One module for each family of ops, found by its file name.

A suite defines `cases() -> Iterable[Case]`. Its docstring heads its section of docs/benchmarks.md:
the first line is the title, and the rest is Markdown.
"""

import importlib
import pkgutil
from types import ModuleType


def names() -> list[str]:
    return sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
