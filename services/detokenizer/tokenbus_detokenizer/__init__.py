"""The detokenizer: tokens to text that only appends, and stop strings."""
