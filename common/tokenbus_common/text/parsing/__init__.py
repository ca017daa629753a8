"""The parts from which the parsers of a streamed reply are written."""
