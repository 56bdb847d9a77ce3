"""Selection by magnitude, and the sparse arrays that it gives."""
