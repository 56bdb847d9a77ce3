"""One package for each family of ops: its API, and a module for each backend."""
