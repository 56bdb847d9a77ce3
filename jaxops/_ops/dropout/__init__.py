"""Dropout, alone and fused with a bias and a residual."""
