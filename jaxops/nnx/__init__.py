"""Layers for Flax NNX. They need the `flax` extra."""

from jaxops.nnx._dropout import Dropout

__all__ = [
    "Dropout",
]
