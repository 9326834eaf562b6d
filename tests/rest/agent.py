"""A scripted model that thinks, calls a tool and reports its result, for the APIs that agents use."""

from contextlib import contextmanager

from tests import scripted
from tests.rest.helpers import serve_http

TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n<tools>' + tools | tojson + '</tools><|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + (' ' + m.name if m.name else '') + '\n' }}
  {%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
  {%- if m.role == 'tool' %}{{ '<tool_response>' + m.tool_call_id + ' ' + m.content + '</tool_response>' }}
  {%- else %}{{ m.content }}{% endif %}
  {%- for c in m.tool_calls %}
    {{- '<tool_call>\n' + {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}
    {{- '\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}
  {%- elif opened %}{{ '<think>\n' }}{% endif %}
{%- endif %}"""

# A cue in the prompt chooses the script. The tool's result has a cue that outranks the question's.
QUESTION, RESULT, REPORT = "How is Oslo for tourists?", "Heavy snow", "Take a coat."
ARGUMENTS, THOUGHT, PREAMBLE = '{"city": "Oslo"}', "I need a tool.", "Let me look."
PATCH = 'say "é"\n'


def _call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


DRAFT = (
    f"Should I write {_call('get_weather', '{}')}? No, it lacks the one city that they named, so not yet. "
    "Once I have put its name in, I can make a proper call for them."
)
SCRIPTS = {
    "": "Hello. Goodbye.",
    "tourists": f"<think>\n{THOUGHT}\n</think>\n\n{PREAMBLE}\n{_call('get_weather', ARGUMENTS)}",
    "visitors": f"<think>\n{THOUGHT}\n</think>\n\n{_call('PartialWeather', ARGUMENTS)}",
    "sailors": f"<think>\n{DRAFT}\n</think>\n\n{_call('get_weather', ARGUMENTS)}",
    "poetry": "Write </think> to stop.",
    "script": _call("files.patch", r'{"input": "say \"é\"\n"}'),
    "record": '{"tags": ["x", "x"]}',
    "snow": f"<think>\nCold.\n</think>\n\n{REPORT}",
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TAGS = {"type": "object", "properties": {"tags": {"type": "array"}}, "required": ["tags"]}
CONTEXT = 1024


@contextmanager
def serve_agent(folder, *flags):
    scripted.build(folder, SCRIPTS, TEMPLATE, added=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    flags = ("--dtype", "float32", "--max-context", CONTEXT, "--kv-slots", 8192, "--alias", "small", *flags)
    with serve_http(folder, *flags) as web:
        yield web


def assert_same_prompt(web, prompt_tokens, **chat):
    """That the last request's prompt was this gRPC chat's: only then does the cache hold all of it."""
    usage = web.grpc.generate(chat=chat, max_new_tokens=1).usage
    assert (usage.prompt_tokens, usage.cached_prompt_tokens) == (prompt_tokens, prompt_tokens - 1)
