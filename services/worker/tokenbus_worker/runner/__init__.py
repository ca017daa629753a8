"""Running a step: the forward pass, speculative decoding and the result."""
