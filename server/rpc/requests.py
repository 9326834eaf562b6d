"""Protobuf requests as the generation layer's types."""

from typing import Any

from google.protobuf import struct_pb2
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import tokenizer_pb2

from .. import limits
from ..errors import invalid
from ..generation.query import Query, SamplingChoices, Text, Tokens
from ..text.constraints.kinds import Choices, Constraint, JsonSchema, LarkGrammar, Regex
from ..text.conversation import Chat, Image, Message, Tool, ToolCall, join_parts


def read_query(request: pb.GenerateRequest) -> Query:
    query = Query(
        input=Tokens(request.tokens.ids) if request.HasField("tokens") else read_text(request),
        request_id=request.request_id,
        model=request.model,
        priority=request.priority,
        cache_salt=request.cache_salt,
        # The fields have the same names, and only those that are set are listed.
        sampling=SamplingChoices(**{field.name: value for field, value in request.sampling.ListFields()}),
    )
    if request.HasField("max_new_tokens"):
        query.max_new_tokens = request.max_new_tokens
    if request.HasField("keep_last_prompt_tokens"):
        query.keep_last_prompt_tokens = request.keep_last_prompt_tokens
    if request.HasField("stopping"):
        stopping = request.stopping
        query.stop_strings = stopping.strings
        query.stop_ids = stopping.token_ids
        query.min_new_tokens = stopping.min_new_tokens
        query.ignore_eos = stopping.ignore_eos
    if request.HasField("output"):
        output = request.output
        query.logprobs = output.logprobs
        query.top_logprobs = output.top_logprobs
        query.logprob_token_ids = output.logprob_token_ids
        query.prompt_logprobs = output.prompt_logprobs or output.prompt_logprobs_start > 0
        query.prompt_logprobs_start = output.prompt_logprobs_start
        query.keep_special_tokens = output.keep_special_tokens
    if request.HasField("constraint"):
        query.constraint = _read_constraint(request.constraint)
    return query


def _read_constraint(constraint: pb.Constraint) -> Constraint:
    match constraint.WhichOneof("kind"):
        case "json_schema":
            return JsonSchema(constraint.json_schema)
        case "regex":
            return Regex(constraint.regex)
        case "choices":
            return Choices(constraint.choices.options)
        case "lark_grammar":
            return LarkGrammar(constraint.lark_grammar)
    raise invalid("constraint", "has no kind: set json_schema, regex, choices or lark_grammar")


def read_text(request: pb.GenerateRequest | tokenizer_pb2.TokenizeRequest) -> Text | Chat:
    if request.HasField("prompt"):
        return Text(request.prompt, request.add_special_tokens or not request.HasField("add_special_tokens"))
    if request.HasField("chat"):
        return _read_chat(request.chat)
    choices = "prompt, chat or tokens" if isinstance(request, pb.GenerateRequest) else "prompt or chat"
    raise invalid("input", f"is missing: set {choices}")


def _read_chat(chat: pb.Chat) -> Chat:
    # Checked before they are copied, which for millions of entries would hold up the event loop.
    limits.check_count("chat.messages", chat.messages, limits.CHAT_MESSAGES)
    limits.check_count("chat.tools", chat.tools, limits.TOOLS)
    limits.check_count("chat.allowed_tools", chat.allowed_tools, limits.TOOLS)
    limits.check_tool_calls(sum(len(message.tool_calls) for message in chat.messages))
    arguments = chat.template_arguments
    limits.check_bytes("chat.template_arguments", arguments.ByteSize(), limits.TEMPLATE_ARGUMENT_BYTES)
    return Chat(
        messages=[_read_message(index, message) for index, message in enumerate(chat.messages)],
        template_arguments={name: _read_value(value) for name, value in arguments.fields.items()},
        continue_final_message=chat.continue_final_message,
        allow_special_tokens=chat.allow_special_tokens,
        thinking=chat.thinking if chat.HasField("thinking") else None,
        reasoning_effort=chat.reasoning_effort,
        max_reasoning_tokens=chat.max_reasoning_tokens if chat.HasField("max_reasoning_tokens") else None,
        tools=[Tool(t.name, t.description, t.parameters_json_schema, t.strict) for t in chat.tools],
        require_tool_call=chat.require_tool_call,
        allowed_tools=list(chat.allowed_tools),
        single_tool_call=chat.single_tool_call,
    )


def _read_message(index: int, message: pb.ChatMessage) -> Message:
    calls = [ToolCall(call.id, call.name, call.arguments_json) for call in message.tool_calls]
    content, images = message.content, list[Image]()
    if message.parts:
        field = f"chat.messages[{index}].parts"
        if content or not all(part.WhichOneof("kind") for part in message.parts):
            raise invalid(field, "must each be a text or an image, and cannot be used with content")
        content, images = join_parts(
            [
                Image(p.image.data, f"parts[{at}]") if p.HasField("image") else p.text
                for at, p in enumerate(message.parts)
            ]
        )
    return Message(
        message.role, content, calls, message.tool_call_id, message.reasoning, message.name, images
    )


def _read_value(value: struct_pb2.Value) -> Any:
    match value.WhichOneof("kind"):
        case "number_value":
            return int(value.number_value) if value.number_value.is_integer() else value.number_value
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
        case "list_value":
            return [_read_value(item) for item in value.list_value.values]
        case "struct_value":  # Sorted, since a map has no order and a prompt must be repeatable.
            return {name: _read_value(item) for name, item in sorted(value.struct_value.fields.items())}
    return None
