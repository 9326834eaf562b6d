"""Loads a checkpoint's tokenizer and chat template. transformers is imported only if there is one."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import StartupError
from .chat import ChatTemplate
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint

_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "tokenizer_config.json")
_REMEDY = "Restore the tokenizer's files, or name another tokenizer with --tokenizer."


def load_tokenizer(checkpoint: "Checkpoint", name: str | None, trust_remote_code: bool) -> Tokenizer | None:
    """Loads the tokenizer of that name, else the checkpoint's own. None, if there is neither."""
    if name is None and not any(map(checkpoint.has_file, _FILES)):
        return None
    # Calls come one text at a time from our own threads, so the library's pool would only add a hop.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    source = name or checkpoint.source
    if name is None:
        checkpoint.files.path(next(filter(checkpoint.has_file, _FILES)))  # names a Git LFS pointer as such
        if not checkpoint.files.remote:  # a folder, or the cached copy of a hub that does not answer
            source = str(checkpoint.files.folder)
    try:
        wrapped = _from_pretrained(source, None if name else checkpoint, trust_remote_code)
    except Exception as error:  # transformers, tokenizers and a checkpoint's own code share no error type.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise StartupError(
                f"The tokenizer of {source} is Python code that comes with it. "
                "If you trust that code, pass --trust-remote-code."
            ) from error
        raise StartupError(f"Cannot load the tokenizer of {source}: {error}\n{_REMEDY}") from error
    tokenizer = Tokenizer(wrapped)
    # Given no vocabulary file, transformers makes a tokenizer of special tokens alone.
    if not any(tokenizer.spell(token, keep_special=False).strip() for token in tokenizer.encode("a", False)):
        raise StartupError(f"The tokenizer of {source} has no vocabulary. {_REMEDY}")
    return tokenizer


def _from_pretrained(source: str, checkpoint: "Checkpoint | None", trust_remote_code: bool) -> Any:
    import transformers
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    revision = checkpoint.revision if checkpoint else None
    settings = get_tokenizer_config(source, revision=revision)
    if settings.get("tokenizer_class") == "LLaMATokenizer" or (checkpoint and _is_bare_llama(checkpoint)):
        # The first conversions of LLaMA name no special tokens, and transformers would leave out their BOS.
        options: dict[str, Any] = {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
            "revision": revision,
        }
        return transformers.LlamaTokenizer.from_pretrained(source, add_bos_token=True, **options)
    # Left to find a config by itself, AutoTokenizer would run the checkpoint's code for that too.
    config = (
        checkpoint.config if checkpoint else transformers.PreTrainedConfig() if trust_remote_code else None
    )
    return transformers.AutoTokenizer.from_pretrained(
        source, revision=revision, config=config, trust_remote_code=trust_remote_code
    )


def _is_bare_llama(checkpoint: "Checkpoint") -> bool:
    files = list(filter(checkpoint.has_file, _FILES))
    return checkpoint.config.model_type == "llama" and files == ["tokenizer.model"]


def load_chat_template(tokenizer: Tokenizer | None, file: Path | None) -> ChatTemplate | None:
    """Loads the template in that file, else the tokenizer's own. None, if there is neither."""
    if tokenizer is None:
        if file is not None:
            raise StartupError("--chat-template needs a tokenizer, and this model has none. Add --tokenizer.")
        return None
    if file is not None:
        try:
            tokenizer.wrapped.chat_template = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"Cannot read --chat-template {file} as UTF-8 text: {error}") from error
        if "messages" not in tokenizer.wrapped.chat_template:
            raise StartupError(f"--chat-template {file} never reads `messages`. It must be a Jinja template.")
    if not tokenizer.wrapped.chat_template:
        return None
    _compile(tokenizer, str(file or "the checkpoint"))
    return ChatTemplate(tokenizer)


def _compile(tokenizer: Tokenizer, origin: str) -> None:
    """Renders once, so that a syntax error stops start-up and the first call does not wait for Jinja."""
    import jinja2

    try:
        tokenizer.wrapped.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(
            f"The chat template of {origin} has an error on line {error.lineno}: {error.message}\n"
            "Pass a corrected one with --chat-template."
        ) from error
    except Exception:  # It compiled, and is free to want another conversation.
        return
