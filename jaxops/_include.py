"""Where the public CUDA headers are."""

from pathlib import Path


def include_dir() -> str:
    """Returns the folder to give nvcc's `-I`, for `#include <jaxops/...>` in your own kernels."""
    package = Path(__file__).resolve().parent
    installed = package / "include"
    # An editable install runs from the checkout, which keeps the headers with the CUDA sources.
    return str(installed if installed.is_dir() else package.parent / "cuda" / "include")
