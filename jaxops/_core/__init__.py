"""What every op shares: backend choice, primitives, partitioning and the random stream."""
