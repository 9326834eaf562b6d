"""The ways in which models write thoughts and tool calls. The parser and the grammars both read these.

Markup is given as the model writes it, though any whitespace may stand where this has some. It may have:
    {name}       the tool's name
    {id}         letters and digits that mean nothing to the server
    {arguments}  the arguments, as a JSON object unless the format spells them otherwise
    {object}     a JSON object with both the name and the arguments
"""

# ruff: noqa: RUF001  (DeepSeek's bars are full-width)

from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtFormat:
    name: str
    opening: str
    closing: str
    # Only where the answer is a series of messages, of which the thought is one.
    next_message: str = ""
    answer_openings: tuple[str, ...] = ()
    aside_opening: str = ""  # opens what the model says before a call


@dataclass(frozen=True)
class Tagged:
    """Each argument has tags of its own. A string stands bare, so only the schema tells it from a number."""

    opening: str  # with {key}
    closing: str
    padding: str = ""  # on both sides of the value


@dataclass(frozen=True)
class Quoted:
    """Like JSON, but keys are bare, and a string stands between two of these quotes without escapes."""

    quote: str


@dataclass(frozen=True)
class CallFormat:
    name: str
    forms: tuple[str, ...]  # of one call. They end alike, and the first is the one that the server writes.
    arguments: Tagged | Quoted | None = None
    arguments_key: str = "arguments"  # in an {object}
    # Around and between the calls of one turn.
    opening: str = ""
    separator: str = ""
    closing: str = ""
    bare: bool = False  # whether a call at the start of the answer needs no opening
    parallel: bool = True  # whether the model has learned to make several calls in a turn
    turn_end: str = ""  # a token that ends a turn of calls, in place of the usual one
    history_id: str = ""  # the ids that the model expects of earlier calls


THOUGHT_FORMATS = (
    ThoughtFormat(
        "Harmony",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        answer_openings=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>{id}<|message|>"),
        aside_opening="<|channel|>commentary<|message|>",
    ),
    ThoughtFormat("Gemma", "<|channel>thought", "<channel|>"),
    ThoughtFormat("<think>", "<think>", "</think>"),
    ThoughtFormat("[THINK]", "[THINK]", "[/THINK]"),
)

HERMES = CallFormat("Hermes", ("<tool_call>\n{object}\n</tool_call>",), separator="\n")

CALL_FORMATS = (
    HERMES,
    CallFormat(
        "Qwen XML",
        ("<tool_call>\n<function={name}>\n{arguments}\n</function>\n</tool_call>",),
        Tagged("<parameter={key}>", "</parameter>", padding="\n"),
        separator="\n",
    ),
    CallFormat(
        "GLM",
        ("<tool_call>{name}\n{arguments}\n</tool_call>",),
        Tagged("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
        separator="\n",
        turn_end="<|observation|>",
    ),
    CallFormat(
        "MiniMax",
        ('<invoke name="{name}">\n{arguments}\n</invoke>',),
        Tagged('<parameter name="{key}">', "</parameter>"),
        opening="<minimax:tool_call>\n",
        separator="\n",
        closing="\n</minimax:tool_call>",
    ),
    CallFormat(
        "Gemma",
        ("<|tool_call>call:{name}{arguments}<tool_call|>",),
        Quoted('<|"|>'),
        turn_end="<|tool_response>",
    ),
    CallFormat(
        "Harmony",
        (
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
            "<|channel|>commentary to=functions.{name} json<|message|>{arguments}",
            "<|channel|>commentary to=functions.{name}<|message|>{arguments}",
            "<|channel|>analysis to=functions.{name} code<|message|>{arguments}",
            " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>{arguments}",
            " to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
            " to=functions.{name}<|channel|>commentary<|message|>{arguments}",
        ),
        parallel=False,
        turn_end="<|call|>",
    ),
    CallFormat(
        "DeepSeek V3.1",
        ("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",),
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        "DeepSeek R1",
        ("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",),
        opening="<｜tool▁calls▁begin｜>",
        separator="\n",
        closing="<｜tool▁calls▁end｜>",
    ),
    CallFormat(
        "Kimi",
        ("<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",),
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        history_id="functions.{name}:{id}",
    ),
    CallFormat("Mistral list", ("{object}",), opening="[TOOL_CALLS] [", separator=", ", closing="]"),
    CallFormat(
        "Mistral",
        ("[TOOL_CALLS]{name}[ARGS]{arguments}", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}"),
    ),
    CallFormat(
        "Llama 3",
        ("{object}",),
        arguments_key="parameters",
        opening="<|python_tag|>",
        separator="; ",
        bare=True,
        parallel=False,
        turn_end="<|eom_id|>",
    ),
)
