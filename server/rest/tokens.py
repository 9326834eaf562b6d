"""vLLM's POST /tokenize and POST /detokenize."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from pydantic import Field
from pydantic_core import to_json

from .. import lanes, limits
from ..errors import invalid
from ..generation import texts, validation
from ..generation.call import Call
from ..generation.model import ServedModel
from ..generation.query import Query, Text
from ..text.conversation import Chat
from .api import Api
from .bodies import Many, TokenId
from .chat import ChatCompletion, ChatMessage
from .reply import Reply


class Tokenize(ChatCompletion):
    """It takes all of a chat completion's fields, so that it gives the very ids that one would use."""

    generates = False

    prompt: str | None = None
    messages: Many[ChatMessage] = Field(default_factory=list, max_length=limits.CHAT_MESSAGES)
    return_token_strs: bool = False

    def queries(self, model: ServedModel) -> Sequence[Query]:
        return []

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        ids = await texts.tokenize(self._source(model), model)
        content: dict[str, Any] = {"count": len(ids), "max_model_len": model.info.context_length}
        names = None
        if self.return_token_strs:
            name_tokens = model.require_tokenizer("prompt").wrapped.convert_ids_to_tokens
            names = await lanes.run(len(ids), partial(name_tokens, ids))
        await reply.json(to_json(content | {"tokens": ids, "token_strs": names}))

    def _source(self, model: ServedModel) -> Text | Chat:
        if (self.prompt is None) != ("messages" in self.model_fields_set):
            raise invalid("prompt", "or messages must be given, and not both")
        if self.prompt is not None:
            model.check_name(self.model)
            return Text(
                self.prompt, self.add_special_tokens or "add_special_tokens" not in self.model_fields_set
            )
        query = super().queries(model)[0]
        validation.check_query(query, model)
        assert query.chat is not None
        return query.chat


class Detokenize(Api):
    generates = False
    names: ClassVar = {"token_ids": "tokens"}

    model: str = ""
    tokens: Many[TokenId]

    @property
    def streams(self) -> bool:
        return False

    def queries(self, model: ServedModel) -> Sequence[Query]:
        return []

    async def answer(self, calls: Sequence[Call], model: ServedModel, request_id: str, reply: Reply) -> None:
        model.check_name(self.model)
        text = await texts.detokenize(self.tokens, keep_special=True, model=model)
        await reply.json(to_json({"prompt": text}))
