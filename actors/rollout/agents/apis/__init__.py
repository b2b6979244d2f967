"""The APIs that the endpoint serves. Each is a module with three functions:

read(body, stored)                 the fields of the `ChatRequest` that a body asks for
answer(completion, body, stored)   the whole answer, built with the maker's own type
events(answer, body)               that answer as the events of a stream
"""

MODULES = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages"}
"""By path. A module is imported at its first request, since its maker's types take seconds to load."""
COUNTS = {"/messages/count_tokens": "/messages", "/responses/input_tokens": "/responses"}
"""The paths that count a request's tokens, each with the path of that request."""
