"""Products with no epilogue, which the layers and the heads share."""
