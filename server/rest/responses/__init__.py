"""OpenAI's Responses API, without its stored state: POST /v1/responses."""
