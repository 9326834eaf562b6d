"""Turns a query's constraint into a matcher, away from the event loop and the scheduler thread."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ...errors import CallError, invalid
from ..answers.recognition import AnswerFormat
from ..answers.thoughts import Place
from ..conversation import Chat
from ..tokenizer import Tokenizer
from . import enforced, grammars, trial, validator
from .kinds import Constraint
from .matcher import Matcher, Vocabulary

T = TypeVar("T")

_workers = ThreadPoolExecutor(max_workers=4, thread_name_prefix="grammar")
# Apart, so that grammars that are known to be safe never wait behind one that is not.
_trial_workers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="grammar-trial")
_validation_workers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="answer-validation")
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
        as_json = format is None or format.calls.arguments is None
        constraint, chat, schemas = await run(_workers, enforced.split, constraint, chat, field, as_json)
        loose = {schema.field: schema.loose for schema in schemas.values()}
        exact = {schema.field: schema.exact for schema in schemas.values() if schema.exact}

        async def build(work: Callable[..., T], *arguments: Any) -> T:
            try:
                return await run(_workers, work, *arguments)
            except CallError:  # llguidance does not say where in a schema its trouble is.
                await self._search(validator.fault_in_grammar, loose)
                raise

        grammar = await build(grammars.write, constraint, chat, field, format, place)
        if (key := hash((scope, grammar, *exact.values()))) not in self._safe:
            survived = await run(_trial_workers, self._trials.survives, grammar)
            if not (survived and await self._search(validator.fault_in_schema, exact)):
                raise invalid(
                    field,
                    f"is too complex: compiling it took over {trial.CPU_SECONDS} seconds, or too much "
                    "memory, or followed too long a chain of references; simplify it",
                )
            if len(self._safe) == _REMEMBERED_GRAMMARS:
                self._safe.clear()
            self._safe.add(key)
        matcher = await build(Matcher, self._index, grammar, field, stop_ids)
        matcher.schemas = {name: schema for name, schema in schemas.items() if schema.exact}
        return matcher

    async def find_fault(self, schema: str, answer: str) -> str:
        """What is wrong with a finished answer. Empty, if nothing is."""
        fault = await asyncio.get_running_loop().run_in_executor(
            _validation_workers, self._trials.run, validator.fault_in_answer, schema, answer
        )
        if fault is None:
            return f"took over {trial.CPU_SECONDS} seconds, or too much memory, to validate"
        return fault

    async def _search(self, find: Callable[..., str], schemas: dict[str, str]) -> bool:
        """Takes schemas by their fields, and raises the first fault. Returns whether it saw them all."""
        if not schemas:
            return True
        fault = await asyncio.get_running_loop().run_in_executor(
            _trial_workers, self._trials.run, validator.first_fault, find, schemas
        )
        if fault:
            raise invalid(*fault) from None
        return fault is not None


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
