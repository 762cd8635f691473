"""Constraints: llguidance decides left to right, and a parser of our own handles holes and cheapest endings.

This package runs on the host and needs no JAX. llguidance and lark are imported when a constraint is first made.
"""

from pdecode.grammar.constraints import Constraint, Grammar, JsonSchema, Regex
from pdecode.grammar.cursor import Thought
from pdecode.grammar.guide import Guide

__all__ = ["Constraint", "Grammar", "Guide", "JsonSchema", "Regex", "Thought"]
