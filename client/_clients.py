"""The blocking client and its asyncio twin. They differ only in how they wait."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

import grpc
from google.protobuf.message import Message
from slotline.v1.embedding_pb2 import EmbedResponse, RerankResponse
from slotline.v1.embedding_pb2_grpc import EmbeddingServiceStub
from slotline.v1.inference_pb2 import (
    AbortRequest,
    AbortResponse,
    GenerateResponse,
    HealthRequest,
    HealthResponse,
    ListRequestsRequest,
    ListRequestsResponse,
)
from slotline.v1.inference_pb2_grpc import InferenceServiceStub
from slotline.v1.tokenizer_pb2 import DetokenizeRequest, DetokenizeResponse, TokenizeResponse
from slotline.v1.tokenizer_pb2_grpc import TokenizerServiceStub

from ._endpoint import Endpoint, File
from ._messages import (
    EmbedOptions,
    GenerateOptions,
    Input,
    Messages,
    RerankOptions,
    TokenizeOptions,
    embed_request,
    generate_request,
    rerank_request,
    tokenize_request,
)

if TYPE_CHECKING:
    from slotline.v1.embedding_pb2_grpc import EmbeddingServiceAsyncStub
    from slotline.v1.inference_pb2_grpc import InferenceServiceAsyncStub
    from slotline.v1.tokenizer_pb2_grpc import TokenizerServiceAsyncStub

Channel = TypeVar("Channel", grpc.Channel, grpc.aio.Channel)
Response = TypeVar("Response")


class Stream:
    """An answer in pieces. The last has the finish reason and the usage."""

    def __init__(self, request_id: str, pieces: "grpc._CallIterator[GenerateResponse]") -> None:
        self.request_id = request_id
        self._pieces = pieces

    def cancel(self) -> None:
        """Ends the call, from any thread or a signal handler. Its reader gets the status CANCELLED."""
        self._pieces.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> GenerateResponse:
        return next(self._pieces)


class AsyncStream:
    """An answer in pieces. The last has the finish reason and the usage."""

    def __init__(self, request_id: str, pieces: AsyncIterator[GenerateResponse]) -> None:
        self.request_id = request_id
        self._pieces = pieces

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> GenerateResponse:
        return await anext(self._pieces)


class _Connected(Generic[Channel]):
    _open: Callable[..., Channel]
    _inference: Any  # each subclass says which kind of stub its channel gives
    _tokenizer: Any
    _embedding: Any

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_client_cert: File | None = None,
        tls_client_key: File | None = None,
        channel: Channel | None = None,
    ) -> None:
        """Connects at the first call.

        Args:
            target: HOST:PORT, unix:PATH or any other gRPC target.
            api_key: Sent as a bearer token, with or without TLS.
            tls: Use TLS, trusting the public authorities. Any of the PEM files below implies it.
            tls_ca: The authorities to trust instead.
            tls_client_cert: With `tls_client_key`, this client's identity for mutual TLS.
            channel: Your own channel, in place of `target` and TLS. It stays yours to close.
        """
        self._endpoint = Endpoint(target, api_key, tls, tls_ca, tls_client_cert, tls_client_key)
        if channel is not None and self._endpoint.uses_tls:  # or the key could leave in the clear
            raise ValueError("the TLS arguments cannot secure your own channel: give it credentials instead")
        self._owns_channel = channel is None
        self._channel: Channel = channel or self._open(self._endpoint)
        self._inference = InferenceServiceStub(self._channel)
        self._tokenizer = TokenizerServiceStub(self._channel)
        self._embedding = EmbeddingServiceStub(self._channel)

    @property
    def target(self) -> str:
        """The address that it was given."""
        return self._endpoint.target

    def _call(self, method: Callable[..., Response], request: Message, timeout: float | None) -> Response:
        metadata = self._endpoint.metadata(getattr(request, "request_id", ""))
        return method(request, timeout=timeout, metadata=metadata)


class Client(_Connected[grpc.Channel]):
    """A blocking client, safe to share between threads.

    A failed call raises `grpc.RpcError`, with `code()` and `details()`. `timeout` is in seconds, for the
    whole call.
    """

    _open = staticmethod(Endpoint.channel)
    _inference: InferenceServiceStub
    _tokenizer: TokenizerServiceStub
    _embedding: EmbeddingServiceStub

    def generate(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> GenerateResponse:
        """Answers a prompt, a list of chat messages, a list of token ids or a whole GenerateRequest."""
        return self._call(self._inference.Generate, generate_request(input, options), timeout)

    @contextmanager
    def stream(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Iterator[Stream]:
        """Like `generate`, in pieces. The block starts once the request is queued; leaving it cancels."""
        request = generate_request(input, options)
        call = self._call(self._inference.GenerateStream, request, timeout)
        try:
            call.initial_metadata()  # from here on, Abort finds the request
            yield Stream(request.request_id, call)
        finally:
            call.cancel()

    def embed(
        self, texts: str | Sequence[str], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> EmbedResponse:
        """Returns a vector for each text, from an embedding model."""
        return self._call(self._embedding.Embed, embed_request(texts, options), timeout)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> RerankResponse:
        """Returns the documents' indices and scores, the best first, from a cross-encoder."""
        return self._call(self._embedding.Rerank, rerank_request(query, documents, options), timeout)

    def abort(self, request_id: str, *, timeout: float | None = None) -> AbortResponse:
        """Ends a live request, whose call returns what it has so far. Its slots are free on return."""
        return self._call(self._inference.Abort, AbortRequest(request_id=request_id), timeout)

    def list_requests(self, *, timeout: float | None = None) -> ListRequestsResponse:
        """Lists this caller's live requests, the oldest first."""
        return self._call(self._inference.ListRequests, ListRequestsRequest(), timeout)

    def health(self, *, timeout: float | None = None) -> HealthResponse:
        """Reports the server's state, model and load."""
        return self._call(self._inference.Health, HealthRequest(), timeout)

    def tokenize(
        self, input: str | Messages, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> TokenizeResponse:
        """Returns the ids that `generate` would use for a prompt or a list of chat messages."""
        return self._call(self._tokenizer.Tokenize, tokenize_request(input, options), timeout)

    def detokenize(
        self, token_ids: Sequence[int], *, keep_special_tokens: bool = False, timeout: float | None = None
    ) -> DetokenizeResponse:
        """Returns the text of token ids."""
        request = DetokenizeRequest(token_ids=token_ids, keep_special_tokens=keep_special_tokens)
        return self._call(self._tokenizer.Detokenize, request, timeout)

    def close(self) -> None:
        """Closes the connection, which cancels its calls."""
        if self._owns_channel:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connected[grpc.aio.Channel]):
    """`Client` for asyncio. Create it in the loop that will use it. Cancelling a task cancels its call."""

    _open = staticmethod(Endpoint.async_channel)
    _inference: "InferenceServiceAsyncStub"
    _tokenizer: "TokenizerServiceAsyncStub"
    _embedding: "EmbeddingServiceAsyncStub"

    async def generate(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> GenerateResponse:
        """See `Client.generate`."""
        return await self._call(self._inference.Generate, generate_request(input, options), timeout)

    @asynccontextmanager
    async def stream(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncIterator[AsyncStream]:
        """See `Client.stream`."""
        request = generate_request(input, options)
        call = self._call(self._inference.GenerateStream, request, timeout)
        try:
            await call.initial_metadata()
            yield AsyncStream(request.request_id, aiter(call))
        finally:
            call.cancel()

    async def embed(
        self, texts: str | Sequence[str], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> EmbedResponse:
        """See `Client.embed`."""
        return await self._call(self._embedding.Embed, embed_request(texts, options), timeout)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> RerankResponse:
        """See `Client.rerank`."""
        return await self._call(self._embedding.Rerank, rerank_request(query, documents, options), timeout)

    async def abort(self, request_id: str, *, timeout: float | None = None) -> AbortResponse:
        """See `Client.abort`."""
        return await self._call(self._inference.Abort, AbortRequest(request_id=request_id), timeout)

    async def list_requests(self, *, timeout: float | None = None) -> ListRequestsResponse:
        """See `Client.list_requests`."""
        return await self._call(self._inference.ListRequests, ListRequestsRequest(), timeout)

    async def health(self, *, timeout: float | None = None) -> HealthResponse:
        """See `Client.health`."""
        return await self._call(self._inference.Health, HealthRequest(), timeout)

    async def tokenize(
        self, input: str | Messages, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> TokenizeResponse:
        """See `Client.tokenize`."""
        return await self._call(self._tokenizer.Tokenize, tokenize_request(input, options), timeout)

    async def detokenize(
        self, token_ids: Sequence[int], *, keep_special_tokens: bool = False, timeout: float | None = None
    ) -> DetokenizeResponse:
        """See `Client.detokenize`."""
        request = DetokenizeRequest(token_ids=token_ids, keep_special_tokens=keep_special_tokens)
        return await self._call(self._tokenizer.Detokenize, request, timeout)

    async def close(self) -> None:
        """See `Client.close`."""
        if self._owns_channel:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
