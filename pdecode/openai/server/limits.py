"""What one request may ask of a server. Each limit keeps it from slowing the others, or from compiling anything."""

from pdecode.engine.programs import BIASES, STOP_TOKENS
from pdecode.openai.bodies import Body
from pdecode.openai.errors import FieldError
from pdecode.openai.requests import Request

MOST_SAMPLES = 128
MOST_STOPS, LONGEST_STOP = 64, 256  # strings, and characters of each
LARGEST_NUMBER = 1e6  # Larger penalties and biases could overflow the logits.
_PENALTIES = "temperature", "presence_penalty", "frequency_penalty", "repetition_penalty"


def check_body(body: Body) -> None:
    """Refuses what can be seen before any work is spent on a request."""
    if (getattr(body, "n", None) or 1) > MOST_SAMPLES:
        raise FieldError("n", f"may be {MOST_SAMPLES} at most.")
    stops = body.stop if isinstance(body.stop, list) else [body.stop]
    if len(stops) > MOST_STOPS or any(isinstance(stop, str) and len(stop) > LONGEST_STOP for stop in stops):
        raise FieldError("stop", f"may hold {MOST_STOPS} strings of {LONGEST_STOP} characters at most.")
    if body.bad_words and isinstance(body.bad_words, list) and not all(isinstance(x, str) for x in body.bad_words):
        raise FieldError("bad_words", "must be strings.")
    if len(biases := body.logit_bias or {}) > BIASES:
        raise FieldError("logit_bias", f"may name {BIASES} tokens at most.")
    numbers = [(name, getattr(body, name) or 0) for name in _PENALTIES] + [("logit_bias", x) for x in biases.values()]
    for name, number in numbers:
        if not abs(number) <= LARGEST_NUMBER:
            raise FieldError(name, f"must lie within {LARGEST_NUMBER:,.0f} of 0.")
    if 0 < (body.repetition_penalty or 0) < 1 / LARGEST_NUMBER:
        raise FieldError("repetition_penalty", f"must be at least {1 / LARGEST_NUMBER:f}.")
    if "chat_template" in (getattr(body, "chat_template_kwargs", None) or ()):
        raise FieldError("chat_template_kwargs", "may not hold a chat_template, since a template is a program.")


def check_request(request: Request, most_outputs: int) -> None:
    """`most_outputs` is the number that the engine can hold, running and waiting."""
    if len(request.options.stop_tokens or ()) > STOP_TOKENS:
        raise FieldError("stop_token_ids", f"and the model's end tokens may be {STOP_TOKENS} at most.")
    if len(request.prompts) * request.n > most_outputs:
        field = "n" if len(request.prompts) == 1 else "prompt"
        raise FieldError(field, f"asks for more than the {most_outputs} outputs that this server can hold.")
