"""A GGUF file as a model: its metadata, translated to the config and the tokenizer that a model's folder would hold."""
