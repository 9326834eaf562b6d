"""What an operator chose. The command line documents each setting."""

from dataclasses import dataclass, field
from pathlib import Path

from ..engine.options import EngineOptions
from ..security import Tls


@dataclass(frozen=True)
class Settings:
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: Path | None = None
    eos_tokens: tuple[str, ...] = ()
    served_name: str | None = None
    aliases: tuple[str, ...] = ()
    lora_dir: Path | None = None
    trust_remote_code: bool = False
    listen: str = "127.0.0.1:50051"
    http: str | None = None
    max_waiting: int = 2048
    tls: Tls | None = None
    api_key_file: Path | None = None
    caller_header: str | None = None
    cors_origins: tuple[str, ...] = ()
    log_format: str = "text"
    drain_seconds: float = 25.0  # within Kubernetes' default grace period of 30
    engine: EngineOptions = field(default_factory=EngineOptions)

    @property
    def name(self) -> str:
        return self.served_name or self.model
