"""A request's output so far, and how much of it the caller has been given."""

from collections.abc import Sequence

from ..engine.request import Request, Score
from ..errors import CallError
from ..text.answers.thoughts import Place, ThoughtReader
from ..text.constraints.enforced import AnswerCheck
from ..text.constraints.matcher import Matcher
from ..text.constraints.thought_limit import ThoughtLimit
from ..text.detokenizer import Detokenizer
from ..text.stops import StopScanner
from .delta import Delta, FinishReason, TokenLogprob
from .model import ServedModel
from .query import Query

# Keeps a delta far below a client's 4 MiB limit, and the event loop's turn short.
_LOGPROBS_PER_DELTA = 1024


class Transcript:
    """Tokens are only stored as they arrive. Text is made a delta at a time, unless stop strings need it."""

    def __init__(self, query: Query, request: Request, model: ServedModel) -> None:
        self.ids: list[int] = []
        self.scores: list[Score] = []  # of the ids not yet taken
        self.prompt_scores: list[Score] = []  # not yet taken
        masks = (
            request.constraint.inner if isinstance(request.constraint, ThoughtLimit) else request.constraint
        )
        self._matcher = masks if isinstance(masks, Matcher) else None
        constrained = self._matcher is not None
        self.check: AnswerCheck | None = None  # of what its grammar cannot express
        if self._matcher and self._matcher.schemas and model.compiler:
            self.check = AnswerCheck(self._matcher.schemas, model.compiler.find_fault)
        # The checkpoint's stop strings end only a free answer: a constraint decides where its own ends.
        strings = [
            *query.stop_strings,
            *(() if constrained or query.ignore_eos else model.defaults.stop_strings),
        ]
        self.stops = StopScanner(strings) if strings else None
        self._request = request
        self._taken = 0
        self._prompt_taken = request.prompt_logprobs_start
        self._scores_per_delta = _LOGPROBS_PER_DELTA // request.score_size
        self._reasoning: list[str] = []  # not yet taken
        self._spellings = self._detokenizer = self._thought = self._tool_calls = None
        if model.tokenizer is None:
            return
        chat, context = query.chat, () if model.info.encoder_decoder else request.prompt
        if constrained:  # The text is what was matched, to its first space.
            context = model.tokenizer.anchor
        format = model.require_chat_template().format if chat else None
        with_markers = format.spellings(chat) if format and chat and not query.keep_special_tokens else None
        self._detokenizer = Detokenizer(model.tokenizer, query.keep_special_tokens, context, with_markers)
        self._spellings = model.tokenizer.spellings(keep_special=True)
        if format and chat:
            self._tool_calls = format.call_parser(chat) if chat.tools else None
            if format.thought and (place := format.place(chat, request.prompt)) is not Place.ANSWER:
                self._thought = ThoughtReader(format.thought, place, self._detokenizer)

    @property
    def has_news(self) -> bool:
        return self._taken < len(self.ids) or bool(self.prompt_scores)

    @property
    def constraint_error(self) -> CallError | None:
        return self._matcher.error if self._matcher else None

    @property
    def reasoning_tokens(self) -> int:
        return self._thought.tokens if self._thought else 0

    def scan(self, token: int) -> bool:
        """Looks for stop strings, after each token. Returns whether this one completes a match."""
        assert self.stops is not None
        assert self._detokenizer is not None
        # A stop id has ended the answer already.
        unseen = token in self._request.stop_ids or (self._thought and self._thought.parser.thinking)
        special = "" if unseen else self._detokenizer.left_out(token)
        self.stops.add(self._decode([token]), len(self.ids) > self._request.min_new_tokens, special)
        return bool(self.stops.match)

    def take(self, ended: bool) -> Delta:
        """Returns what is new, or the first part of it if that has many logprobs."""
        delta, room = Delta(), self._scores_per_delta
        if self.prompt_scores:
            prompt_ids = self._request.prompt[self._prompt_taken : self._prompt_taken + room]
            delta.prompt_logprobs = self._take_logprobs(prompt_ids, self.prompt_scores)
            self._prompt_taken += len(delta.prompt_logprobs)
            if self.prompt_scores:
                return delta

        if self._request.logprobs:
            delta.token_ids = self.ids[self._taken : self._taken + room]
            delta.logprobs = self._take_logprobs(delta.token_ids, self.scores)
        else:
            delta.token_ids = self.ids[self._taken :]
        self._taken += len(delta.token_ids)

        if self._detokenizer is not None:
            final = ended and not self.has_news
            delta.text = self._decode(delta.token_ids) if self.stops is None else self.stops.take(final)
            if final and not (self.stops and self.stops.match):
                delta.text += (
                    self._answer(self._thought.flush()) if self._thought else self._detokenizer.flush()
                )
            if self._reasoning:
                delta.reasoning, self._reasoning = "".join(self._reasoning), []
            if self._tool_calls is not None:
                stop = self.stops.match if self.stops else ""
                delta.text, delta.tool_calls = self._tool_calls.add(delta.text, final, stop)
        return delta

    def finish_reason(self, reason: FinishReason) -> FinishReason:
        """Refines the reason why generation ended, once everything has been taken."""
        called = self._tool_calls is not None and self._tool_calls.found
        return FinishReason.TOOL_CALLS if called and reason is FinishReason.EOS else reason

    def stop_broke_constraint(self) -> bool:
        """Whether the text before the stop that ended it is only the start of what its constraint allows."""
        if (matcher := self._matcher) is None:
            return False
        if self.stops is None or not self.stops.match:
            return not matcher.could_end(self.ids[:-1], "")
        if self._tool_calls is not None and self._tool_calls.closed_by(self.stops.match):
            return False
        assert self._detokenizer is not None
        return not matcher.could_end(*self._detokenizer.without(self.ids, self.stops.cut))

    def _decode(self, ids: Sequence[int]) -> str:
        """Returns the answer's text, and keeps the thought's for the next delta."""
        assert self._detokenizer is not None
        if ids and ids[-1] in self._request.stop_ids:  # It can only be the last token, and has no text.
            ids = ids[:-1]
        return self._answer(self._thought.add(ids)) if self._thought else self._detokenizer.add(ids)

    def _answer(self, parts: tuple[str, str]) -> str:
        self._reasoning.append(parts[0])
        return parts[1]

    def _take_logprobs(self, ids: Sequence[int], scores: list[Score]) -> list[TokenLogprob]:
        logprobs = [
            TokenLogprob(
                token, self._spell(token), logprob, [TokenLogprob(t, self._spell(t), p) for t, p in top]
            )
            for token, (logprob, top) in zip(ids, scores, strict=False)
        ]
        del scores[: len(logprobs)]
        return logprobs

    def _spell(self, token: int) -> bytes:
        return b"" if self._spellings is None else self._spellings[token]
