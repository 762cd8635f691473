"""The learned drafters. Each is a `protocol.Draft`, and `Speculative` runs them all."""
