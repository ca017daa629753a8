"""Quantized weights: their one form in memory, and the ways into it."""
