"""slotline.v1.TokenizerService."""

from slotline.v1 import tokenizer_pb2 as pb

from ..generation import texts
from ..generation.errors import CallError
from ..generation.generator import Generator
from . import statuses
from .requests import read_text
from .statuses import Context


class TokenizerService:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        try:
            model = self._generator.loaded_model()
            return pb.TokenizeResponse(token_ids=await texts.tokenize(read_text(request), model))
        except CallError as error:
            await statuses.abort(context, error)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        try:
            model = self._generator.loaded_model()
            text = await texts.detokenize(request.token_ids, request.keep_special_tokens, model)
            return pb.DetokenizeResponse(text=text)
        except CallError as error:
            await statuses.abort(context, error)
