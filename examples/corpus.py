"""Text as batches of bytes."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def load(path: Path | None, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation bytes: the first nine tenths of a text, and the rest.

    Without a path, the text is Python's language reference. Exits with one line on a bad file.
    """
    try:
        text = path.read_bytes() if path else _language_reference()
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}") from None
    needed = 10 * (context + 1)
    if len(text) < needed:
        raise SystemExit(
            f"error: {path or 'the default text'} has {len(text)} bytes, and a context of "
            f"{context} needs {needed}: give a longer --text or a smaller --context"
        )
    data = np.frombuffer(text, np.uint8)
    held_out = len(data) // 10
    return data[:-held_out], data[-held_out:]


def windows(data: np.ndarray, rng: np.random.Generator, count: int, context: int) -> np.ndarray:
    """Random runs of `context + 1` bytes: the inputs and, one place on, the targets."""
    starts = rng.integers(len(data) - context, size=(count, 1))
    return data[starts + np.arange(context + 1)].astype(np.int32)


def _language_reference() -> bytes:
    # Topics repeat each other's paragraphs, which would leak training text into validation.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    return "\n\n".join(paragraphs).encode()
