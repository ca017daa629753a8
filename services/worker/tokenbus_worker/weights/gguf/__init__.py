"""Reading a GGUF file's tensors, under transformers' names and in its layouts."""
