"""An HTTP server for OpenAI's protocol, over one `Engine`."""

from pdecode.openai.server.server import Server
