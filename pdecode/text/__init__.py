"""The host's side of decoding: prompts in, text out, and the scheduling of rows between."""
