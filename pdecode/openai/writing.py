"""Chooses who writes the answer to a request."""

from collections.abc import Sequence

from pdecode.loading.language_model import LanguageModel
from pdecode.openai.answer import Answer, Json
from pdecode.openai.bodies import ChatBody, CompletionBody, ResponsesBody
from pdecode.openai.completions import ChatAnswer, CompletionAnswer
from pdecode.openai.requests import Request
from pdecode.openai.responses import ResponseAnswer
from pdecode.text.results import Result

_ANSWERS: dict[type, type[Answer]] = {
    ChatBody: ChatAnswer,
    CompletionBody: CompletionAnswer,
    ResponsesBody: ResponseAnswer,
}


def answer_to(lm: LanguageModel, request: Request, name: str, prompt_ids: Sequence[list[int]]) -> Answer:
    return _ANSWERS[type(request.body)](lm, request, name, prompt_ids)


def response_body(lm: LanguageModel, request: Request, results: Sequence[Result], name: str) -> Json:
    """Returns the whole answer to a request, given its results in order. Its id is made from the `name`."""
    return answer_to(lm, request, name, [result.prompt_ids for result in results]).whole(results)
