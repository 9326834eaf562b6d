"""slotline.v1.EmbeddingService."""

import asyncio

from google.protobuf.wrappers_pb2 import BytesValue
from slotline.v1 import embedding_pb2 as pb

from ..generation.delta import Usage
from ..generation.generator import Generator
from ..generation.pooling import PoolingQuery, Vectors, rank
from ..generation.query import ID_HEADER
from .middleware import Exchange
from .responses import write_usage

SERVICE = pb.DESCRIPTOR.services_by_name["EmbeddingService"]


class EmbeddingService:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    async def Embed(self, request: pb.EmbedRequest, exchange: Exchange) -> pb.EmbedResponse:
        query = PoolingQuery(request.texts, prompt_name=request.prompt_name)
        query.dimensions = request.dimensions if request.HasField("dimensions") else None
        vectors, usage = await self._pool(query, request, exchange)
        response = pb.EmbedResponse(usage=write_usage(usage), model=self._generator.name)
        for index, vector in enumerate(vectors):
            # On the wire, packed floats are their bytes. That spares a Python object for each.
            response.embeddings.add().MergeFromString(BytesValue(value=vector.tobytes()).SerializeToString())
            if index % 256 == 255:
                await asyncio.sleep(0)
        return response

    async def Rerank(self, request: pb.RerankRequest, exchange: Exchange) -> pb.RerankResponse:
        query = PoolingQuery(request.documents, request.query)
        query.top_n = request.top_n if request.HasField("top_n") else None
        logits, usage = await self._pool(query, request, exchange)
        results = [pb.Ranking(index=i, logit=x, relevance_score=p) for i, x, p in rank(logits, query.top_n)]
        return pb.RerankResponse(results=results, usage=write_usage(usage), model=self._generator.name)

    async def _pool(
        self, query: PoolingQuery, request: pb.EmbedRequest | pb.RerankRequest, exchange: Exchange
    ) -> tuple[Vectors, Usage]:
        exchange.record.generates = True
        query.request_id = request.request_id or exchange.headers.get(ID_HEADER, "")
        query.model, query.truncate, query.priority = request.model, request.truncate, request.priority
        pooled = await self._generator.pool(exchange.caller, query, exchange.hold, exchange.record)
        exchange.send_headers((ID_HEADER, exchange.record.request_id))
        return pooled
