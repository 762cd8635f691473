"""OpenAI's protocol: a request's body becomes prompts and options, and results become the body of a response.

Only `server` knows of HTTP. The rest serves batch files too.
"""

from pdecode.openai.errors import error_code
from pdecode.openai.requests import Request, read_request
from pdecode.openai.writing import answer_to, response_body
