"""Text and nothing else: prompts in, and out the detokenised text with its stops and thoughts."""
