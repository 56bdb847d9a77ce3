"""Bernoulli sampling."""
