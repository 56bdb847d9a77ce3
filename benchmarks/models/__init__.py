"""The training step of whole models, with stock Flax layers and with those of jaxops."""
