"""What the layers of NNX and linen share."""
