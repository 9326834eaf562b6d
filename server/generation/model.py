"""What the generation layer knows of the model that it serves."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..engine.options import EngineInfo
from ..errors import CallError, Code, quote
from ..models.memory import Adapter
from ..text.chat import ChatTemplate
from ..text.constraints.compiler import Compiler
from ..text.tokenizer import Tokenizer
from .adapters import AdapterFolder
from .defaults import Defaults

if TYPE_CHECKING:
    from ..models.spec import Pooling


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
    pooling: "Pooling | None" = None
    adapter: Adapter | None = None  # if MODEL is one
    adapters: AdapterFolder | None = None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.name, *self.aliases)))

    @property
    def adapter_names(self) -> list[str]:
        """None of them hides one of the model's own."""
        return [name for name in self.adapters.names if name not in self.names] if self.adapters else []

    def may_be_adapter(self, name: str) -> bool:
        return self.adapters is not None and name not in ("", self.name, *self.aliases)

    def answers_as(self, name: str) -> str:
        return name if self.may_be_adapter(name) else self.name

    def check_name(self, name: str) -> None:
        if name not in ("", self.name, *self.aliases) and name not in self.adapter_names:
            raise self._not_found(name)

    async def find_adapter(self, name: str) -> Adapter:
        if self.adapters is None or (adapter := await self.adapters.get(name)) is None:
            raise self._not_found(name)
        return adapter

    def _not_found(self, name: str) -> CallError:
        other = "one of the server's adapters" if self.adapters else "serve with it as an --alias"
        return CallError(
            Code.NOT_FOUND, f"{quote(name)} is not served here; use {self.name!r}, or {other}", "model"
        )

    def require_task(self, task: str) -> None:
        if task != self.info.task:
            message = f"{self.name!r} can {self.info.task}, and cannot {task}: call a server whose model can"
            raise CallError(Code.FAILED_PRECONDITION, message, "model")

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
