"""Constraints: llguidance decides left to right, and a parser of our own handles holes, cheapest endings and tables.

This package runs on the host and needs no JAX. llguidance, lark and jsonschema are imported when they are first needed.
"""

from pdecode.grammar.constraints import Choice, Constraint, Grammar, Regex
from pdecode.grammar.guide import Guide
from pdecode.grammar.schemas.constraint import JsonSchema
from pdecode.grammar.thought import Thought
