"""Images on a worker: transformers' vision encoder on our kernels, run in slices, and its outputs in a step."""
