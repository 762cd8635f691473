"""Turns a body into the engine's requests. It knows nothing of connections, and its work is done in threads."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pydantic_core

from pdecode.engine.engine import Engine
from pdecode.engine.requests import Request
from pdecode.errors import DataError
from pdecode.loading.language_model import LanguageModel
from pdecode.openai.answer import Answer
from pdecode.openai.bodies import BODIES, Body, CompletionBody, parsed
from pdecode.openai.errors import StatusError
from pdecode.openai.requests import request_of, token_limit
from pdecode.openai.server import limits
from pdecode.openai.writing import answer_to
from pdecode.options import Options
from pdecode.sampling.noise import resolve_seed
from pdecode.text.prompts import encode_prompt

_COMPLETION_TOKENS = 16  # The protocol gives a plain completion so many by default.


class Started(NamedTuple):
    answer: Answer
    requests: Sequence[Request]  # one for each output


@dataclass(eq=False)
class Service:
    """What a server's requests share.

    Attributes:
        name: The model's, as clients give it.
        defaults: The options that a body leaves out.
        has_a_limit: Whether `defaults` was given a `max_new_tokens`.
        capacity: The most requests that may be open, and the most outputs that the engine holds.
        has_tenants: Whether there are several keys, whose cached prefixes must be kept apart.
        ready: Whether it has warmed up, and is not closing.
    """

    lm: LanguageModel
    engine: Engine
    name: str
    defaults: Options
    has_a_limit: bool
    capacity: int
    max_body_bytes: int
    has_tenants: bool
    ready: bool = False
    created: int = field(default_factory=lambda: int(time.time()))

    def check_ready(self) -> None:
        if not self.ready:
            raise StatusError(503, "not_ready", "The server is warming up, or shutting down.")

    def models(self) -> list[dict[str, Any]]:
        facts = {"created": self.created, "owned_by": "pdecode", "max_model_len": self.engine.max_model_len}
        parents = {self.name: None} | {name: self.name for name in self.engine.adapters if name != self.name}
        return [{"id": name, "object": "model", "parent": parent, **facts} for name, parent in parents.items()]

    def model(self, name: Any) -> dict[str, Any]:
        models = self.models()
        for model in models:
            if model["id"] == name:
                return model
        known = ", ".join(model["id"] for model in models)
        raise StatusError(404, "model_not_found", f"There is no model {name!r:.80}. This server has: {known}.")

    def read(self, url: str, text: bytes) -> Body:
        """Does the checks that take no longer than reading the body."""
        try:
            given = pydantic_core.from_json(
                text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False
            )
        except ValueError as error:
            raise DataError(f"The body is not JSON in UTF-8, or is nested more than 200 deep: {error}.") from None
        body = parsed(BODIES[url], given)
        body.model = self.name if body.model in (None, "") else body.model
        if body.model != self.name:
            self.model(body.model)
        limits.check_body(body)
        return body

    def start(self, body: Body, caller: int) -> Started:
        """Compiles a body's constraint, encodes its prompts, and hands them to the engine."""
        adapter = None if body.model == self.name else body.model
        defaults = self.defaults.replace(max_new_tokens=self._default_limit(body), adapter=adapter)
        request = request_of(self.lm, body, defaults)
        limits.check_request(request, self.capacity)
        options, longest = vars(request.options) | {"seed": None}, self.engine.max_model_len
        if token_limit(body) is None and longest < self.lm.model.config.max_model_len:
            rooms = (longest - len(encode_prompt(self.lm, prompt, request.options)) for prompt in request.prompts)
            options["max_new_tokens"] = [min(max(room, 1), request.options.max_new_tokens) for room in rooms]
        requests = self.engine.submit_many(
            request.prompts,
            seeds=[resolve_seed(request.options.seed) for _ in request.prompts],
            n=request.n,
            priority=body.priority,
            cache_salt=json.dumps([caller, body.cache_salt]) if self.has_tenants else body.cache_salt,
            **options,
        )
        prompt_ids = [own.prompt_ids for own in requests]
        return Started(answer_to(self.lm, request, secrets.token_hex(12), prompt_ids), requests)

    def _default_limit(self, body: Body) -> int:
        """A chat may fill the context, unless every place that it might fill is paid for, as under masked diffusion."""
        config = self.lm.model.config
        if self.has_a_limit or not config.causal:
            return self.defaults.max_new_tokens
        return (
            max(_COMPLETION_TOKENS, body.min_tokens or 0) if isinstance(body, CompletionBody) else config.max_model_len
        )
