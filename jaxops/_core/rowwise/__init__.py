"""What row-wise ops share: the Pallas launcher, and the limits of the CUDA skeleton."""
