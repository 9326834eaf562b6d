"""OpenAI's POST /v1/embeddings, and Cohere's and Jina's POST /v1/rerank."""

import asyncio
import base64
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from .. import limits
from ..errors import invalid
from ..generation.delta import Usage
from ..generation.pooling import PoolingQuery, Vectors, rank
from ..generation.query import ID_HEADER
from .api import Body
from .bodies import Integer, Many, Unsupported
from .common_fields import Priority, Prompt


class PoolingApi(Body):
    unsupported: ClassVar[Unsupported] = {"truncate_prompt_tokens": (-1,)}

    model: str = ""
    truncate: bool = False
    truncate_prompt_tokens: Integer | None = None  # vLLM's: -1 cuts a text to fit
    priority: Priority = 0

    def pooling_query(self, request_id: str) -> PoolingQuery:
        query = self._texts()
        query.request_id, query.model, query.priority = request_id, self.model, -self.priority
        query.truncate = self.truncate or self.truncate_prompt_tokens is not None
        return query

    @abstractmethod
    def _texts(self) -> PoolingQuery: ...

    @abstractmethod
    async def response(self, vectors: Vectors, usage: Usage, model: str, request_id: str) -> bytes: ...


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list) and not (value and isinstance(value[0], int)) else [value]


class Embeddings(PoolingApi):
    names: ClassVar = {"texts": "input", "request_id": ID_HEADER}

    input: Annotated[Many[Prompt], Field(max_length=limits.TEXTS), BeforeValidator(_one_or_many)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None
    prompt_name: str = ""

    def _texts(self) -> PoolingQuery:
        if len(set(map(type, self.input))) > 1:
            raise invalid("texts", "must be all strings, or all lists of token ids")
        return PoolingQuery(self.input, dimensions=self.dimensions, prompt_name=self.prompt_name)

    async def response(self, vectors: Vectors, usage: Usage, model: str, request_id: str) -> bytes:
        entries = []
        for index, vector in enumerate(vectors):
            values = (
                vector.tolist() if self.encoding_format == "float" else base64.b64encode(vector.tobytes())
            )
            entries.append(to_json({"object": "embedding", "index": index, "embedding": values}))
            if index % 16 == 15:
                await asyncio.sleep(0)
        counts = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
        head = to_json({"object": "list", "model": model, "usage": counts}).removesuffix(b"}")
        return b"".join((head, b',"data":[', b",".join(entries), b"]}"))


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class Rerank(PoolingApi):
    unsupported: ClassVar = {**PoolingApi.unsupported, "rank_fields": (["text"],), "max_chunks_per_doc": (1,)}
    names: ClassVar = {"request_id": ID_HEADER}

    query: str
    documents: Many[Annotated[str, BeforeValidator(_text_of)]] = Field(max_length=limits.TEXTS)
    top_n: Integer | None = None
    return_documents: bool = False
    max_tokens_per_doc: Annotated[Integer, Field(ge=1)] | None = None

    def _texts(self) -> PoolingQuery:
        return PoolingQuery(
            self.documents, self.query, top_n=self.top_n, document_tokens=self.max_tokens_per_doc
        )

    async def response(self, vectors: Vectors, usage: Usage, model: str, request_id: str) -> bytes:
        results = [
            {"index": index, "relevance_score": relevance}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index, _, relevance in rank(vectors, self.top_n)
        ]
        counts = {
            "usage": {"total_tokens": usage.prompt_tokens},
            "meta": {"tokens": {"input_tokens": usage.prompt_tokens}},
        }
        return to_json({"id": request_id, "model": model, "results": results, **counts})
