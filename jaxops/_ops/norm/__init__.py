"""Dropout and a residual sum, fused with a layer norm or an RMS norm."""
