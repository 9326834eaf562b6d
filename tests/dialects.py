"""How each family of models writes its answers: in a small template of our own, and in the published ones.

Nothing here comes from the server's descriptions of the formats, which it is there to check.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import tokenizers
import transformers
from slotline.server.models.quirks import Quirks
from slotline.server.text.chat import ChatTemplate
from slotline.server.text.tokenizer import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template


def real_template(name):
    """A published checkpoint's template. They are not ours to copy, so they lie beside the checkout."""
    file = Path(__file__).parents[2] / "shared" / "templates" / f"{name}.jinja"
    if not file.exists():
        pytest.skip(f"needs the published template at {file}")
    return file.read_text(encoding="utf-8")


@dataclass(frozen=True)
class Dialect:
    format: str  # the server's name for it
    calls: str  # Jinja that writes the calls of the message `m`
    markers: str  # its added tokens
    special: bool = False  # whether they are special ones
    thought: str = ""  # with THOUGHT in it
    before_text: str = ""
    parallel: bool = True
    eos: str = "<|im_end|>"
    call_end: str = ""  # the token that ends a turn of calls, if EOS does not
    published: str = ""

    @property
    def template(self):
        if self.published:
            return real_template(self.published)
        thought = self.thought.replace("THOUGHT", "{{ m.reasoning_content }}").replace("\n", "{{ '\\n' }}")
        return (
            "{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}"
            "<|im_start|>{{ m.role }}:{% if m.reasoning_content %}" + thought + "{% endif %}"
            "{% if m.role == 'tool' %}{{ m.tool_call_id }} gave {% endif %}{{ m.content }}"
            "{% if m.tool_calls %}" + self.calls + "{% endif %}{{ eos_token }}{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
        )

    def write_calls(self, *calls):
        """Each is a name and its arguments."""
        turn = {
            "tool_calls": [{"id": "abc123XYZ", "function": {"name": n, "arguments": a}} for n, a in calls]
        }
        return render_jinja_template([[turn]], chat_template="{% set m = messages[0] %}" + self.calls)[0][0]

    def think(self, text):
        return self.thought.replace("THOUGHT", text)


def _each(call, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}"
    )


def _pairs(pair):
    return "{% for k, v in f.arguments.items() %}" + pair + "{% endfor %}"


_JSON, _BARE = "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
_PYTHON = "{{ v | tojson if v is iterable and v is not string else v }}"
_THINK, _THINK_TAGS = "<think>\nTHOUGHT\n</think>\n\n", "<think> </think> "
_TOOL_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response> "
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k in v | sort %}{{ k }}:{{ value(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for i in v %}{{ value(i) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_CALLS, _CALLS_END, _CALL, _CALL_END, _SEP = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
_DEEPSEEK = f"{_THINK_TAGS} {_CALLS} {_CALLS_END} {_CALL} {_CALL_END} {_SEP} "
_DEEPSEEK += "<\uff5cUser\uff5c> <\uff5cAssistant\uff5c>"
_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] "

OWN = {
    "hermes": Dialect(
        "Hermes",
        _each("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n"),
        _THINK_TAGS + _TOOL_TAGS,
        thought=_THINK,
    ),
    "qwen-xml": Dialect(
        "Qwen XML",
        _each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _pairs(f"<parameter={{{{ k }}}}>\n{_PYTHON}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        _THINK_TAGS + _TOOL_TAGS,
        thought=_THINK,
    ),
    "glm": Dialect(
        "GLM",
        _each(
            "<tool_call>{{ f.name }}"
            + _pairs(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_BARE}</arg_value>")
            + "</tool_call>"
        ),
        _THINK_TAGS + _TOOL_TAGS + "<arg_key> </arg_key> <arg_value> </arg_value> <|assistant|>",
        thought="<think>THOUGHT</think>",
        eos="<|user|>",
        call_end="<|observation|>",
    ),
    "minimax": Dialect(
        "MiniMax",
        "<minimax:tool_call>\n"
        + _each(
            '<invoke name="{{ f.name }}">\n'
            + _pairs(f'<parameter name="{{{{ k }}}}">{_BARE}</parameter>\n')
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        _THINK_TAGS + "<minimax:tool_call> </minimax:tool_call> ]~b]",
        thought=_THINK,
        eos="[e~[",
    ),
    "gemma": Dialect(
        "Gemma",
        _GEMMA_VALUE + _each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        '<|turn> <|think|> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|>',
        special=True,
        thought="<|channel>thought\nTHOUGHT\n<channel|>",
        eos="<turn|>",
        call_end="<|tool_response>",
    ),
    "harmony": Dialect(
        "Harmony",
        _each(f"<|channel|>commentary to=functions.{{{{ f.name }}}} <|constrain|>json<|message|>{_JSON}"),
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        special=True,
        thought="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
        before_text="<|channel|>final<|message|>",
        parallel=False,
        eos="<|return|>",
        call_end="<|call|>",
    ),
    "deepseek-v3": Dialect(
        "DeepSeek V3.1",
        _CALLS + _each(f"{_CALL}{{{{ f.name }}}}{_SEP}{_JSON}{_CALL_END}") + _CALLS_END,
        _DEEPSEEK,
        thought="<think>THOUGHT</think>",
        eos="<\uff5cend▁of▁sentence\uff5c>",
    ),
    "deepseek-r1": Dialect(
        "DeepSeek R1",
        _CALLS
        + _each(f"{_CALL}function{_SEP}{{{{ f.name }}}}\n```json\n{_JSON}\n```{_CALL_END}", "\n")
        + _CALLS_END,
        _DEEPSEEK,
        thought=_THINK,
        eos="<\uff5cend▁of▁sentence\uff5c>",
    ),
    "kimi": Dialect(
        "Kimi",
        "<|tool_calls_section_begin|>"
        + _each(
            "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}"
            f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|> "
        "<|tool_call_argument_begin|> <|im_middle|>",
    ),
    "mistral-list": Dialect(
        "Mistral list", "[TOOL_CALLS][" + _each("{{ f | tojson }}", ", ") + "]", _MISTRAL, True, eos="</s>"
    ),
    "mistral": Dialect(
        "Mistral",
        _each(f"[TOOL_CALLS]{{{{ f.name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}"),
        _MISTRAL + "[CALL_ID] [ARGS]",
        special=True,
        eos="</s>",
    ),
    "llama": Dialect(
        "Llama 3",
        _each("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}", "; "),
        "<|python_tag|> <|start_header_id|> <|end_header_id|>",
        special=True,
        parallel=False,
        eos="<|eot_id|>",
    ),
}

_GLM_4_5 = _each(
    "<tool_call>{{ f.name }}\n"
    + _pairs(f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{_BARE}</arg_value>\n")
    + "</tool_call>",
    "\n",
)
PUBLISHED = {
    name: replace(OWN[own], published=name, **changes)
    for name, own, changes in [
        ("deepseek-r1-distill", "deepseek-r1", {}),
        ("deepseek-v3.1", "deepseek-v3", {}),
        ("gemma-4", "gemma", {}),
        ("glm-4.5", "glm", {"thought": "\n<think>THOUGHT</think>\n", "calls": _GLM_4_5}),
        ("glm-4.7", "glm", {}),
        ("gpt-oss", "harmony", {}),
        ("kimi-k2", "kimi", {}),
        ("llama-3.1", "llama", {}),
        ("minimax-m2", "minimax", {}),
        ("mistral-nemo", "mistral-list", {}),
        ("mistral-small-3.2", "mistral", {}),
        ("nemotron-3-nano", "qwen-xml", {"thought": "<think>\nTHOUGHT\n</think>\n"}),
        ("qwen3", "hermes", {}),
        ("qwen3-coder", "qwen-xml", {"thought": ""}),
        ("qwen3.5", "qwen-xml", {}),
        ("qwen3.6", "qwen-xml", {}),
    ]
}
DIALECTS = OWN | PUBLISHED


def byte_template(source, markers=(), special=False, eos="<|im_end|>"):
    """A ChatTemplate whose tokenizer has only the bytes and these markers, and so is made at once."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({sign: n for n, sign in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    wrapped = transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<bos>", eos_token=eos)
    wrapped.add_tokens(list(markers), special_tokens=special)
    wrapped.chat_template = source
    return ChatTemplate(Tokenizer(wrapped, Quirks(), None, encoder=False))


@functools.cache
def template_of(name, special=None):
    dialect = DIALECTS[name]
    special = dialect.special if special is None else special
    return byte_template(dialect.template, dialect.markers.split(), special, dialect.eos)


def prompt_of(template, chat):
    template.check(chat, max_bytes=1 << 20)
    return template.format.tokenizer.wrapped.decode(template.encode(chat))
