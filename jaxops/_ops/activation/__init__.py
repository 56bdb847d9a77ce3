"""A bias and an activation, alone or followed by dropout."""
