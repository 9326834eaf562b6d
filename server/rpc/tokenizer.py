"""slotline.v1.TokenizerService."""

from slotline.v1 import tokenizer_pb2 as pb

from ..generation import texts
from ..generation.generator import Generator
from .middleware import Middleware
from .requests import read_text
from .statuses import Context

NAME = "slotline.v1.TokenizerService"


class TokenizerService:
    def __init__(self, generator: Generator, middleware: Middleware) -> None:
        self._middleware = middleware
        self._generator = generator

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._middleware.answer(f"{NAME}/Tokenize", context):
            model = self._generator.loaded_model()
            return pb.TokenizeResponse(token_ids=await texts.tokenize(read_text(request), model))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._middleware.answer(f"{NAME}/Detokenize", context):
            model = self._generator.loaded_model()
            text = await texts.detokenize(request.token_ids, request.keep_special_tokens, model)
            return pb.DetokenizeResponse(text=text)
