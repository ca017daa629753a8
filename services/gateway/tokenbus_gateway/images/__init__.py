"""The images of prompts: their limits, how their bytes are obtained, and where those are kept."""
