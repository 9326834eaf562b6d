"""What the generation layer knows of the model that it serves."""

from dataclasses import dataclass

from ..engine.options import EngineInfo
from ..errors import CallError, Code, quote
from ..text.chat import ChatTemplate
from ..text.constraints.compiler import Compiler
from ..text.tokenizer import Tokenizer
from .defaults import Defaults


@dataclass(frozen=True)
class ServedModel:
    name: str
    info: EngineInfo
    eos_ids: frozenset[int]
    defaults: Defaults
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    compiler: Compiler | None
    aliases: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.name, *self.aliases)))

    def check_name(self, name: str) -> None:
        if name not in ("", self.name, *self.aliases):
            message = f"{quote(name)} is not served here; use {self.name!r}, or serve with it as an --alias"
            raise CallError(Code.NOT_FOUND, message, "model")

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            message = "needs a tokenizer, and this model has none: use ids, or serve with --tokenizer"
            raise CallError(Code.FAILED_PRECONDITION, message, field)
        return self.tokenizer

    def require_chat_template(self) -> ChatTemplate:
        self.require_tokenizer("chat")
        if self.chat_template is None:
            message = "needs a template, and this model has none: use prompt, or serve with --chat-template"
            raise CallError(Code.FAILED_PRECONDITION, message, "chat")
        return self.chat_template

    def require_compiler(self, field: str) -> Compiler:
        self.require_tokenizer(field)
        if self.compiler is None:
            message = "needs an EOS id to end the answer: serve with --eos-token"
            raise CallError(Code.FAILED_PRECONDITION, message, field)
        return self.compiler
