"""Images in prompts: checking each file, and putting its placeholders into the prompt."""
