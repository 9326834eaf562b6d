"""slotline.v1.TokenizerService."""

from slotline.v1 import tokenizer_pb2 as pb

from ..generation import texts
from ..generation.generator import Generator
from .middleware import Exchange
from .requests import read_text

SERVICE = pb.DESCRIPTOR.services_by_name["TokenizerService"]


class TokenizerService:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    async def Tokenize(self, request: pb.TokenizeRequest, _: Exchange) -> pb.TokenizeResponse:
        model = self._generator.loaded_model()
        return pb.TokenizeResponse(token_ids=await texts.tokenize(read_text(request), model))

    async def Detokenize(self, request: pb.DetokenizeRequest, _: Exchange) -> pb.DetokenizeResponse:
        model = self._generator.loaded_model()
        text = await texts.detokenize(request.token_ids, request.keep_special_tokens, model)
        return pb.DetokenizeResponse(text=text)
