"""Which tokens end an answer. Fine-tunes often name theirs only in the tokenizer or the chat template."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..errors import StartupError
from .tokenizer import Tokenizer

_ANSWER = "SlotlineProbe"


def find_eos_ids(
    configured: Iterable[int], tokenizer: Tokenizer | None, chosen: Sequence[str], vocab_size: int
) -> frozenset[int]:
    """`configured` are those of the checkpoint's configs, and `chosen` the operator's."""
    ids: list[int | None] = [*configured, *(_chosen_id(text, tokenizer, vocab_size) for text in chosen)]
    if tokenizer is not None:
        ids += [tokenizer.wrapped.eos_token_id, _end_of_turn(tokenizer)]
        ids += map(tokenizer.token_id, tokenizer.quirks.turn_ends)
    return frozenset(token for token in ids if token is not None and 0 <= token < vocab_size)


def _chosen_id(text: str, tokenizer: Tokenizer | None, vocab_size: int) -> int:
    if tokenizer is None:
        raise StartupError("--eos-token needs a tokenizer, and this model has none. Add --tokenizer.")
    named = tokenizer.token_id(text)
    ids = tokenizer.encode(text, add_special_tokens=False) if named is None else [named]
    if len(ids) != 1 or ids[0] >= vocab_size or (named is None and ids[0] == tokenizer.wrapped.unk_token_id):
        raise StartupError(
            f"--eos-token {text!r} is not one token of this model. Check its spelling in the tokenizer's "
            "files. A request can end at any text, with a stop string."
        )
    return ids[0]


def _end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The added token that the chat template puts after an answer, which the model has learned to write."""
    question, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}
    # Some templates close the last answer in a way of its own. Others leave it to the next turn's opening.
    for messages in ([question, answer], [question, answer, question]):
        rendered = ""
        with suppress(Exception):  # There may be no template, and one may refuse any conversation.
            rendered = tokenizer.wrapped.apply_chat_template(messages, tokenize=False)
        for token in tokenizer.encode(rendered.partition(_ANSWER)[2].strip(), add_special_tokens=False):
            if tokenizer.spell(token, keep_special=True).strip():
                return token if token in tokenizer.wrapped.added_tokens_decoder else None
    return None
