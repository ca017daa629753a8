"""Quantized weights: their layout in memory, quantization at load time, and the formats of quantized checkpoints."""
