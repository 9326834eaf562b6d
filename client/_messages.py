"""Turns Python arguments into request messages."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from slotline.v1.embedding_pb2 import EmbedRequest, RerankRequest
from slotline.v1.inference_pb2 import Chat, ChatMessage, GenerateRequest, Tool
from slotline.v1.tokenizer_pb2 import TokenizeRequest

Messages = Sequence[Mapping[str, Any] | ChatMessage]
Input = str | Messages | Sequence[int] | GenerateRequest


class TokenizeOptions(TypedDict, total=False):
    """The keywords that decide which tokens a prompt or a chat becomes."""

    add_special_tokens: bool | None
    template_arguments: Mapping[str, Any] | None
    continue_final_message: bool | None
    allow_special_tokens: bool | None
    tools: Sequence[Mapping[str, Any] | Tool] | None
    require_tool_call: bool | None
    allowed_tools: Sequence[str] | None
    single_tool_call: bool | None
    thinking: bool | None
    reasoning_effort: str | None
    max_reasoning_tokens: int | None


class GenerateOptions(TokenizeOptions, total=False):
    """GenerateRequest's fields, flattened. This is for type checkers: KEYWORDS comes from the contract."""

    request_id: str | None
    model: str | None
    max_new_tokens: int | None
    keep_last_prompt_tokens: int | None
    priority: int | None
    cache_salt: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    min_new_tokens: int | None
    ignore_eos: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    logprob_token_ids: Sequence[int] | None
    prompt_logprobs: bool | None
    prompt_logprobs_start: int | None
    keep_special_tokens: bool | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    lark_grammar: str | None


class PoolingOptions(TypedDict, total=False):
    request_id: str | None
    model: str | None
    truncate: bool | None
    priority: int | None


class EmbedOptions(PoolingOptions, total=False):
    dimensions: int | None
    prompt_name: str | None


class RerankOptions(PoolingOptions, total=False):
    top_n: int | None


def embed_request(texts: str | Sequence[str], options: Mapping[str, Any]) -> EmbedRequest:
    request = EmbedRequest(texts=[texts] if isinstance(texts, str) else texts, **options)
    request.request_id = request.request_id or uuid.uuid4().hex
    return request


def rerank_request(query: str, documents: Sequence[str], options: Mapping[str, Any]) -> RerankRequest:
    if isinstance(documents, str):
        raise TypeError("documents must be a list of strings")
    request = RerankRequest(query=query, documents=documents, **options)
    request.request_id = request.request_id or uuid.uuid4().hex
    return request


def _keywords() -> dict[str, tuple[str, ...]]:
    """Maps each keyword to its field's path in GenerateRequest."""
    renamed: dict[tuple[str, ...], str] = {
        ("stopping", "strings"): "stop",
        ("stopping", "token_ids"): "stop_token_ids",
    }
    positional = {("prompt",), ("chat", "messages"), ("tokens", "ids")}
    paths: list[tuple[str, ...]] = []
    for field in GenerateRequest.DESCRIPTOR.fields:
        if field.message_type is None:
            paths.append((field.name,))
        else:
            paths.extend((field.name, inner.name) for inner in field.message_type.fields)
    return {renamed.get(path, path[-1]): path for path in paths if path not in positional}


KEYWORDS = _keywords()


def generate_request(input: Input, options: Mapping[str, Any]) -> GenerateRequest:
    """The request always has an id, so that the caller can abort it, also through a proxy."""
    request = GenerateRequest()
    request.CopyFrom(input if isinstance(input, GenerateRequest) else GenerateRequest(**_input_field(input)))
    kinds = [
        name for name, path in KEYWORDS.items() if path[0] == "constraint" and options.get(name) is not None
    ]
    if len(kinds) > 1:  # the last would replace the others
        raise TypeError(f"give one constraint, not {' and '.join(kinds)}")
    for keyword, value in options.items():
        if keyword not in KEYWORDS:
            raise TypeError(f"unknown keyword {keyword!r}; choose from {', '.join(sorted(KEYWORDS))}")
        if value is not None:
            _set(request, keyword, value)
    request.request_id = request.request_id or uuid.uuid4().hex
    return request


def tokenize_request(input: str | Messages, options: Mapping[str, Any]) -> TokenizeRequest:
    request = generate_request(input, options)
    fields = {field.name: value for field, value in request.ListFields() if field.name != "request_id"}
    return TokenizeRequest(**fields)


def _input_field(input: str | Messages | Sequence[int]) -> dict[str, Any]:
    if isinstance(input, str):
        return {"prompt": input}
    if not isinstance(input, bytes | Mapping):
        items: list[Any] = list(input)
        if items and all(isinstance(item, Mapping | ChatMessage) for item in items):
            return {"chat": Chat(messages=items)}
        if all(hasattr(item, "__index__") for item in items):
            return {"tokens": {"ids": items}}
    raise TypeError("the input must be one string, a list of chat messages or a list of token ids")


def _field_value(keyword: str, value: Any) -> Any:
    """Turns the forms that are natural in Python into those that the field takes."""
    match keyword, value:
        case "stop" | "allowed_tools", str():
            return [value]
        case "choices", str():
            raise TypeError("expected a list of strings")
        case "choices", _:
            return {"options": value}
        case "json_schema" | "parameters_json_schema", Mapping():
            return json.dumps(dict(value))
        case "tools", _:
            return [
                {name: _field_value(name, item) for name, item in tool.items()}
                if isinstance(tool, Mapping)
                else tool
                for tool in value
            ]
    return value


def _set(request: GenerateRequest, keyword: str, value: object) -> None:
    *groups, name = KEYWORDS[keyword]
    if groups == ["chat"] and not request.HasField("chat"):  # setting it would replace the input
        raise TypeError(f"{keyword} needs a list of chat messages as the input")
    message: Any = getattr(request, groups[0]) if groups else request
    try:
        update = type(message)(**{name: _field_value(keyword, value)})
    except (TypeError, ValueError) as error:  # protobuf does not say which field
        raise type(error)(f"{keyword}: {error}") from None
    message.ClearField(name)
    message.MergeFrom(update)
