"""The device: rows, batches, CUDA graphs, sampling, warm-up and sizing."""
