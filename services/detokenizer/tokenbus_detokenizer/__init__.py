"""The detokenizer: turns token ids into streamed text, and finds stop strings, reasoning and tool calls in it."""
