"""Layers for Flax linen. They need the `flax` extra."""

from jaxops._attention_fn import attention_fn
from jaxops.linen._dense import DenseActivation
from jaxops.linen._dropout import Dropout

__all__ = [
    "DenseActivation",
    "Dropout",
    "attention_fn",
]
