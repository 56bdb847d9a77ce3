"""Text as batches of bytes or tokens. A bad file exits with one line."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def read(path: Path) -> str:
    """A user's text, with plain newlines and no byte-order mark."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(
            f"error: {path} is not UTF-8 text (byte {error.object[error.start]:#04x} on line "
            f"{line}): save it as UTF-8"
        ) from None


def split(data: np.ndarray, context: int, source: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation data: the first nine tenths, and the rest."""
    needed = 10 * (context + 1)
    if len(data) < needed:
        raise SystemExit(
            f"error: {source} has {len(data)} {unit}, and a context of {context} needs {needed}: "
            "give a longer text or a smaller --context"
        )
    held_out = len(data) // 10
    return data[:-held_out], data[-held_out:]


def load(path: Path | None, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation bytes. Without a path, the text is Python's language reference."""
    text = read(path) if path else _language_reference()
    data = np.frombuffer(text.encode(), np.uint8)
    return split(data, context, str(path or "the default text"), "bytes")


def windows(data: np.ndarray, rng: np.random.Generator, count: int, context: int) -> np.ndarray:
    """Random runs of `context + 1` items: the inputs and, one place on, the targets."""
    starts = rng.integers(len(data) - context, size=(count, 1))
    return data[starts + np.arange(context + 1)].astype(np.int32)


def printable(text: str) -> str:
    """Without the control characters that a model can emit, and that a terminal would act on."""
    return "".join(c for c in text if c.isprintable() or c in "\n\t")


def _language_reference() -> str:
    # Topics repeat each other's paragraphs, which would leak training text into validation.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    return "\n\n".join(paragraphs)
