"""The tokenizer: chat templates, encoding, and the checks that need the vocabulary or the context length."""
