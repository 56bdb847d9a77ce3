"""Times each op beside its peers and a copy: `python -m benchmarks --help`."""
