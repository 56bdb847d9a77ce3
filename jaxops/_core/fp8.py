"""The `quantize` argument."""

from typing import Any, Literal

Quantize = Literal["fp8"] | None


def checked(quantize: Any) -> Quantize:
    """Checks one."""
    if quantize is None:
        return None
    if isinstance(quantize, str) and quantize == "fp8":
        return "fp8"
    raise ValueError(f"quantize must be 'fp8' or None, got {quantize!r}. None turns it off.")
