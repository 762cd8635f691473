"""OpenAI's protocol: a request's body becomes prompts and options, and results become the body of a response.

It knows nothing of where a body comes from.
"""

from pdecode.openai.requests import Request, read_request
from pdecode.openai.responses import error_code, response_body
