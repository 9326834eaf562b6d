"""An answer as content blocks: in events, or in one message."""

from typing import Any

from pydantic_core import to_json

from ...generation.call import Call
from ...generation.delta import Finish, Usage
from ...text.conversation import ToolCall
from ..api import finish_reason
from ..blocks import Block, Blocks, Step
from ..reply import Reply

# Clients send a thought back only if it has a signature. One that they asked not to see follows this.
_SIGNATURE = "slotline:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "abort"}


def signed_thought(signature: str) -> str:
    return signature.removeprefix(_SIGNATURE) if signature.startswith(_SIGNATURE) else ""


class MessageWriter:
    """A whole answer takes the same steps as a stream, without the events."""

    def __init__(self, fields: dict[str, Any], reply: Reply, stream: bool, hide_thought: bool) -> None:
        self._message = fields | {"type": "message", "role": "assistant"}
        self._content: list[bytes] = []  # the finished blocks, as JSON
        self._reply = reply
        self._stream = stream
        self._hide_thought = hide_thought

    async def write(self, call: Call, max_tokens: int | None) -> None:
        if self._stream:
            await self._reply.open_stream()
        empty: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(call.usage),
        }
        await self._send("message_start", message=self._message | empty)
        blocks = Blocks(call)
        async for step, block in blocks:
            await self._write_block(step, block)
        for tool_call in blocks.tool_calls:
            await self._write_call(tool_call)

        assert blocks.finish is not None
        ending, usage = _ending(blocks.finish, max_tokens), _usage(call.usage)
        await self._send("message_delta", delta=ending, usage=usage)
        await self._send("message_stop")
        if self._stream:
            return await self._reply.close_stream()
        content = b"[" + b",".join(self._content) + b"]"
        await self._reply.json(_with_json(self._message | ending | {"usage": usage}, b"content", content))

    async def _write_block(self, step: Step, block: Block) -> None:
        kind = "thinking" if block.kind == "reasoning" else "text"
        hidden = kind == "thinking" and self._hide_thought
        fields = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
        if step is Step.START:
            await self._send_in_block("start", content_block=fields)
        elif step is Step.GROW and not hidden:
            await self._send_in_block("delta", delta={"type": f"{kind}_delta", kind: block.pieces[-1]})
        elif step is Step.END:
            text = "".join(block.pieces)
            fields[kind] = "" if hidden else text
            if kind == "thinking":
                fields["signature"] = signature = _SIGNATURE + (text if hidden else "")
                await self._send_in_block("delta", delta={"type": "signature_delta", "signature": signature})
            await self._end_block(to_json(fields))

    async def _write_call(self, call: ToolCall) -> None:
        fields = {"type": "tool_use", "id": call.id, "name": call.name}
        await self._send_in_block("start", content_block=fields | {"input": {}})
        await self._send_in_block(
            "delta", delta={"type": "input_json_delta", "partial_json": call.arguments_json}
        )
        await self._end_block(_with_json(fields, b"input", call.arguments_json.encode()))

    async def _end_block(self, block: bytes) -> None:
        await self._send_in_block("stop")
        self._content.append(block)

    async def _send_in_block(self, event: str, **fields: Any) -> None:
        await self._send(f"content_block_{event}", index=len(self._content), **fields)

    async def _send(self, event: str, **fields: Any) -> None:
        if self._stream:
            await self._reply.named_event({"type": event} | fields)


def _with_json(fields: dict[str, Any], key: bytes, value: bytes) -> bytes:
    """Adds a value that is JSON already. Parsing a call's arguments would round their numbers."""
    return b'%b,"%b":%b}' % (to_json(fields).removesuffix(b"}"), key, value)


def _ending(finish: Finish, max_tokens: int | None) -> dict[str, Any]:
    reason = _STOP_REASONS[finish_reason(finish) or ""]
    if reason == "end_turn" and finish.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}
    if (
        reason == "max_tokens"
        and not finish.broke_constraint
        and finish.usage.generated_tokens < (max_tokens or 0)
    ):
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, Any]:
    """Anthropic's input tokens leave out those that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_prompt_tokens,
        "cache_read_input_tokens": usage.cached_prompt_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
