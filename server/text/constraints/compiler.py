"""Turns a query's constraint into a matcher, away from the event loop and the scheduler thread."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from ...errors import invalid
from ..answers.recognition import AnswerFormat
from ..answers.thoughts import Place
from ..conversation import Chat
from ..tokenizer import Tokenizer
from . import grammars, trial
from .kinds import Constraint
from .matcher import Matcher, Vocabulary

_workers = ThreadPoolExecutor(max_workers=4, thread_name_prefix="grammar")
# Apart, so that grammars that are known to be safe never wait behind one that is not.
_trial_workers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="grammar-trial")
_REMEMBERED_GRAMMARS = 4096


class Compiler:
    """Making one holds the GIL for a while, so it is made before serving starts."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        vocabulary = _vocabulary(tokenizer, vocab_size, eos_ids)
        self._index = vocabulary.index()
        self._trials = trial.Trials(vocabulary)
        self._safe: set[int] = set()  # the hashes of the scopes and grammars that survived their trial

    async def compile(
        self,
        constraint: Constraint | None,
        chat: Chat | None,
        stop_ids: Collection[int],
        field: str,
        format: AnswerFormat | None = None,
        place: Place = Place.ANSWER,
        scope: str = "",
    ) -> Matcher:
        """A trial counts only in its `scope`, or a quick answer would show what another caller has sent."""
        run = asyncio.get_running_loop().run_in_executor
        grammar = await run(_workers, grammars.write, constraint, chat, field, format, place)
        if (key := hash((scope, grammar))) not in self._safe:
            if not await run(_trial_workers, self._trials.survives, grammar):
                raise invalid(
                    field,
                    f"is too complex: compiling it took over {trial.CPU_SECONDS} seconds, or too much "
                    "memory, or followed too long a chain of references; simplify it",
                )
            if len(self._safe) == _REMEMBERED_GRAMMARS:
                self._safe.clear()
            self._safe.add(key)
        return await run(_workers, Matcher, self._index, grammar, field, stop_ids)


def _vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> Vocabulary:
    """Made of the detokenizer's own spellings, so that the text that is matched is the text that is sent."""
    tokens, special = [], []
    for token in range(vocab_size):
        spelling = tokenizer.spell(token, keep_special=False)
        if not spelling or token in eos_ids:
            spelling = tokenizer.spell(token, keep_special=True)  # nothing, if the tokenizer lacks this id
            if spelling or token in eos_ids:
                special.append(token)
        # No UTF-8 has this byte, and llguidance marks special tokens with it.
        tokens.append(b"" if b"\xff" in spelling else spelling)
    return Vocabulary(tokens, special, sorted(eos_ids))
