"""The training step: a faster way to run it, larger batches, or several models at once."""
