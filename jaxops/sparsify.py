"""Keeps the entries of largest magnitude, with static shapes and no host synchronisation."""

from jaxops._ops.sparsify.api import (
    Sparse,
    all_reduce,
    nonzero,
    threshold,
    to_dense,
    top_k,
    zero_below,
)

__all__ = ["Sparse", "all_reduce", "nonzero", "threshold", "to_dense", "top_k", "zero_below"]
