"""The parts that build draft trees, which token recycling and speculative decoding share."""
