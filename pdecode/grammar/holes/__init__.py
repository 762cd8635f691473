"""Checks text with holes against a grammar, for the methods that fill a block in any order (EPIC)."""
