"""Checkpoints of quantized weights, read as the floating-point weights that they stand for."""
