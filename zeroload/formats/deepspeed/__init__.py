"""DeepSpeed's own checkpoints, read as the state dict of the unsplit model."""
