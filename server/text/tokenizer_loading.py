"""Loads a checkpoint's tokenizer and chat template. transformers is imported only if there is one."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import StartupError
from . import tekken
from .chat import ChatTemplate
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint
    from ..checkpoints.files import Files

_SETTINGS, _WHOLE = "tokenizer_config.json", "tokenizer.json"
_OLD_TEMPLATE = "chat_template.json"  # where the processors of models that take images used to keep theirs
_SIGNS = (_SETTINGS, _WHOLE, "tokenizer.model", "spiece.model", "vocab.json", tekken.FILE)  # of a tokenizer
_COMMON_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_VOCABULARY_FILES = ("*.model", "*.tiktoken", "*vocab*.*", "merges.txt")
_TEXT_SUFFIXES = (".json", ".jinja", ".txt", ".tiktoken", ".py")
_REMEDY = "Restore the tokenizer's files, or name another tokenizer with --tokenizer."


def load_tokenizer(checkpoint: "Checkpoint", name: str | None, trust_remote_code: bool) -> Tokenizer | None:
    """Loads the tokenizer of that name, else the checkpoint's own. None, if there is neither."""
    from ..checkpoints.files import Files
    from ..models.families import quirks_of
    from ..models.spec import EncoderDecoderSpec

    files = checkpoint.files if name is None or name == checkpoint.source else Files.open(name, None, _SIGNS)
    if name is None and checkpoint.adapter and checkpoint.adapter.matching(*_SIGNS[1:]):
        files = checkpoint.adapter  # A fine-tune may bring its own template.
    if not (present := files.matching(*_SIGNS)):
        if name is None:
            return None
        raise StartupError(f"--tokenizer {name} has none of {', '.join(_SIGNS)}.")
    # Calls come one text at a time from our own threads, so the library's pool would only add a hop.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    settings = files.optional_json(_SETTINGS)
    try:
        quirks = quirks_of(checkpoint.config.model_type, settings.get("tokenizer_class") or "")
        corrections = quirks.tokenizer_settings(settings, present)
        wrapped = _from_pretrained(files, settings, corrections, checkpoint.config, trust_remote_code)
        if hasattr(wrapped, "backend_tokenizer"):
            quirks.repair_tokenizer(wrapped.backend_tokenizer)
        _name_bos_and_eos(wrapped, settings, checkpoint.config)
        encoder = isinstance(checkpoint.spec, EncoderDecoderSpec) or checkpoint.pooling is not None
        tokenizer = Tokenizer(wrapped, quirks, _add_bos(settings | corrections), encoder)
    except StartupError:
        raise
    except Exception as error:  # transformers, tokenizers and a checkpoint's own code share no error type.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise StartupError(
                f"The tokenizer of {files.source} is Python code that comes with it. "
                "If you trust that code, pass --trust-remote-code."
            ) from error
        raise StartupError(f"Cannot load the tokenizer of {files.source}: {error}\n{_REMEDY}") from error
    # Given no vocabulary file, transformers makes a tokenizer of special tokens alone.
    if not any(tokenizer.spell(token, keep_special=False).strip() for token in tokenizer.encode("a", False)):
        raise StartupError(f"The tokenizer of {files.source} has no vocabulary. {_REMEDY}")
    if files is not checkpoint.files:
        files.mark_whole()
    return tokenizer


def _from_pretrained(
    files: "Files", settings: dict[str, Any], corrections: dict[str, Any], config: Any, trust_code: bool
) -> Any:
    """transformers reads a copy. Left to itself, it fails on a BOM, and skips a file that the hub refuses."""
    import transformers

    code, kind = settings.get("auto_map") or {}, (settings | corrections).get("tokenizer_class") or ""
    is_built_in = hasattr(transformers, kind) or hasattr(transformers, kind.removesuffix("Fast"))
    has_code = (isinstance(code, list) or "AutoTokenizer" in code) and (trust_code or not is_built_in)
    # A named class would keep only the vocabulary of tokenizer.json, and split and join text in its own way.
    is_whole = (files.has(_WHOLE) or files.has(tekken.FILE)) and not has_code
    patterns = [*_COMMON_FILES, *(() if is_whole else _VOCABULARY_FILES)]
    if has_code and trust_code:
        patterns.append("*.py")
    # These overrule special_tokens_map.json only if they are given as arguments.
    arguments = {key: value for key, value in corrections.items() if key != "tokenizer_class"}
    with tempfile.TemporaryDirectory(prefix="slotline-") as scratch:
        folder = Path(scratch, "tokenizer")  # transformers keeps a copy of a tokenizer's code under this name
        folder.mkdir()
        for name in sorted(files.matching(*patterns)):
            _copy(files, name, folder / name)
        if files.has(_OLD_TEMPLATE) and not settings.get("chat_template"):
            settings = settings | {"chat_template": files.json(_OLD_TEMPLATE).get("chat_template")}
        if is_whole and not files.has(_WHOLE):
            stated = {key: value for key, value in settings.items() if value is not None}
            settings = tekken.convert(files.json(tekken.FILE), folder / _WHOLE) | stated
        (folder / _SETTINGS).write_text(json.dumps(settings | corrections))
        if is_whole:
            return transformers.TokenizersBackend.from_pretrained(folder, **arguments)
        # Without a config, AutoTokenizer would look for one, and run the checkpoint's code for that too.
        if kind:
            config = transformers.PreTrainedConfig()
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_code, **arguments
        )


def _copy(files: "Files", name: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.suffix in _TEXT_SUFFIXES and name != _SETTINGS:
        target.write_text(files.text(name), encoding="utf-8")
    else:
        target.write_bytes(files.path(name).read_bytes())


def _name_bos_and_eos(wrapped: Any, settings: dict[str, Any], config: Any) -> None:
    """Templates use these names, which old tokenizers leave to their class. config.json has the ids."""
    for role in ("bos_token", "eos_token"):
        token = getattr(config, f"{role}_id", None)
        if (
            role not in settings
            and not getattr(wrapped, role)
            and token in list(wrapped.added_tokens_decoder)
        ):
            setattr(wrapped, role, wrapped.added_tokens_decoder[token].content)


def _add_bos(settings: dict[str, Any]) -> bool | None:
    """transformers 5 drops this key beside a tokenizer.json, but models were trained with it in force."""
    stated = settings.get("add_bos_token")
    # The generic class never obeyed it, so its models were trained with tokenizer.json's BOS regardless.
    is_generic = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    return None if stated is None or (is_generic and not stated) else bool(stated)


def load_chat_template(
    tokenizer: Tokenizer | None, file: Path | None, image_names: Sequence[str] = ()
) -> ChatTemplate | None:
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
    return ChatTemplate(tokenizer, image_names)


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
