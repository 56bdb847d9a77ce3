"""Flash attention with dropout inside the kernel."""
