"""Layers for Flax linen. They need the `flax` extra."""

from jaxops._attention_fn import attention_fn
from jaxops.linen._dense import DenseActivation
from jaxops.linen._dropout import Dropout
from jaxops.linen._norm import DropoutAddLayerNorm, DropoutAddRMSNorm

__all__ = [
    "DenseActivation",
    "Dropout",
    "DropoutAddLayerNorm",
    "DropoutAddRMSNorm",
    "attention_fn",
]
