"""Turns the `constraint` of a pure call into tables, or says why it cannot."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from pdecode.checks import check_type
from pdecode.decoding.device_masks import FREE, DeviceMasks
from pdecode.decoding.method import Drafter, Method
from pdecode.errors import ConstraintError, SettingError, failures_named
from pdecode.grammar import Constraint
from pdecode.grammar.tables import Tables, Wanted, bases_of
from pdecode.models import PagedModel


def device_masks_for(
    method: Method, model: PagedModel, given: Any, stop_tokens: Any, prompts: int, n: int
) -> DeviceMasks | None:
    constraints = list(given) if isinstance(given, list | tuple) else [given] * prompts
    if len(constraints) != prompts:
        raise SettingError(f"constraint must be one, or a list with one for each of the {prompts} prompts.")
    if not isinstance(method, Drafter):
        raise SettingError("Under unverified blocks or diffusion, a constraint needs the host. Use generate.")
    if model.spelling.tokenizer is None:
        raise SettingError("A constraint needs a tokenizer, and this model has none.")
    with failures_named(SettingError, "With a constraint, stop_tokens cannot be traced"):
        stops = tuple(np.ravel(model.config.end_tokens if stop_tokens is None else stop_tokens).tolist())
    if not (stops := tuple(token for token in stops if 0 <= token < model.config.vocab_size)):
        raise SettingError("With a constraint, decode needs an end token. Give stop_tokens.")

    def tables_of(constraint: Constraint) -> Tables:
        check_type("constraint", constraint, Constraint, "pdecode.Regex('[0-9]+')")
        vocabulary = constraint.vocabulary(model.spelling.tokenizer, model.config.vocab_size)
        if isinstance(tables := constraint.tables(Wanted(vocabulary, stops)), str):
            raise ConstraintError(f"decode has no tables for this {type(constraint).__name__}. {tables} Use generate.")
        return tables

    rows = [None if constraint is None else tables_of(constraint) for constraint in constraints for _ in range(n)]
    if not (distinct := list(dict.fromkeys(filter(None, rows)))):
        return None
    bases = bases_of(distinct)
    context = model.config.max_model_len
    columns = zip(*((bases[own], own.start, context, context) if own else (FREE, 0, 0, 0) for own in rows))
    words = np.concatenate([own.words for own in distinct])
    return DeviceMasks(jnp.asarray(words), *(jnp.array(column, jnp.int32) for column in columns))
