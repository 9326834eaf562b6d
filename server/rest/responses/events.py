"""An answer as output items: in events, or in one response."""

import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import to_json

from ...generation.call import Call
from ...generation.delta import Finish, FinishReason
from ...text.conversation import ToolCall
from .. import chats
from ..api import finish_reason
from ..blocks import Block, Blocks, Step
from ..reply import Reply


class Declared(NamedTuple):
    """A tool, as its caller knows it."""

    name: str
    namespace: str
    custom: bool


class ResponseWriter:
    """A whole answer takes the same steps as a stream, without the events."""

    def __init__(
        self, fields: dict[str, Any], tools: Mapping[str, Declared], reply: Reply, stream: bool
    ) -> None:
        self._output: list[dict[str, Any]] = []
        self._response = fields | {"object": "response", "created_at": int(time.time()), "store": False}
        self._response |= {"status": "in_progress", "output": self._output}
        self._response |= dict.fromkeys(("error", "incomplete_details", "usage"))
        self._tools = tools
        self._reply = reply
        self._stream = stream
        self._logprobs: list[dict[str, Any]] = []  # those sent so far

    async def write(self, call: Call) -> None:
        if self._stream:
            await self._reply.open_stream()
        await self._send("created", response=self._response)
        await self._send("in_progress", response=self._response)
        blocks = Blocks(call)
        async for step, block in blocks:
            await self._write_block(step, block, blocks)
        for tool_call in blocks.tool_calls:
            await self._write_call(tool_call)

        assert blocks.finish is not None
        status, usage = _status(blocks.finish), call.usage
        if status == "incomplete":  # No reason of OpenAI's fits an Abort.
            aborted = blocks.finish.reason is FinishReason.ABORTED
            self._response["incomplete_details"] = {} if aborted else {"reason": "max_output_tokens"}
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        await self._send(status, response=self._response)
        await (self._reply.close_stream() if self._stream else self._reply.json(to_json(self._response)))

    async def fail(self, error: dict[str, Any]) -> None:
        code = "rate_limit_exceeded" if error["type"] == "rate_limit_error" else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": error["message"]}}
        await self._send("failed", response=self._response)

    async def _write_block(self, step: Step, block: Block, blocks: Blocks) -> None:
        thought = block.kind == "reasoning"
        kind = "reasoning_text" if thought else "output_text"
        part: dict[str, Any] = {"type": kind, "text": ""} | ({} if thought else {"annotations": []})
        if step is Step.START:
            item = (
                {"type": "reasoning", "summary": []} if thought else {"type": "message", "role": "assistant"}
            )
            await self._start_item("rs" if thought else "msg", item | {"content": []})
            return await self._send_in_item("content_part.added", content_index=0, part=part)

        new = [] if thought else list(map(chats.logprob, blocks.logprobs[len(self._logprobs) :]))
        self._logprobs += new
        if step is Step.GROW:
            scores = {} if thought else {"logprobs": new}
            return await self._send_in_item(
                f"{kind}.delta", content_index=0, delta=block.pieces[-1], **scores
            )

        scores = {} if thought else {"logprobs": self._logprobs}
        part |= {"text": "".join(block.pieces), **scores}
        await self._send_in_item(f"{kind}.done", content_index=0, text=part["text"], **scores)
        await self._send_in_item("content_part.done", content_index=0, part=part)
        await self._end_item(content=[part], status=_status(blocks.finish))

    async def _write_call(self, call: ToolCall) -> None:
        tool = self._tools[call.name]
        if tool.custom:
            kind, prefix, key, value = "custom_tool_call", "ctc", "input", chats.custom_input(call)
        else:
            kind, prefix, key, value = "function_call", "fc", "arguments", call.arguments_json
        item = {"type": kind, "call_id": call.id, "name": tool.name, key: ""}
        await self._start_item(prefix, item | ({"namespace": tool.namespace} if tool.namespace else {}))
        await self._send_in_item(f"{kind}_{key}.delta", delta=value)
        await self._send_in_item(f"{kind}_{key}.done", name=tool.name, **{key: value})
        await self._end_item(status="completed", **{key: value})

    async def _start_item(self, prefix: str, item: Mapping[str, Any]) -> None:
        self._output.append({"id": f"{prefix}_{secrets.token_hex(16)}", **item, "status": "in_progress"})
        await self._send("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    async def _end_item(self, **fields: Any) -> None:
        self._output[-1] |= fields
        await self._send("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    async def _send_in_item(self, event: str, **fields: Any) -> None:
        await self._send(event, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    async def _send(self, event: str, **fields: Any) -> None:
        if self._stream:
            head = {"type": f"response.{event}", "sequence_number": self._reply.events}
            await self._reply.named_event(head | fields)


def _status(finish: Finish | None) -> str:
    return "incomplete" if finish_reason(finish) in ("length", "abort") else "completed"
