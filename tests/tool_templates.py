"""Small chat templates that write tools and calls as three families of checkpoints do."""

from tests import folders


def _template(tools, calls, result):
    return (
        "{% if tools %}" + tools + "{% endif %}{% for m in messages %}"
        "{% if 'tool_calls' in m %}{{ m.content }}" + calls + "{{ eos_token }}"
        "{% elif m.role == 'tool' %}" + result + "{{ eos_token }}"
        "{% else %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )


_MISTRAL_TOOLS = "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"
_MISTRAL_RESULT = (
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
    "[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
)
TEMPLATES = {
    "hermes": _template(
        "<tools>{{ tools | tojson }}</tools>",
        "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}",
        "<tool_response>{{ m.tool_call_id }} {{ m.content }}</tool_response>",
    ),
    "llama3": _template(
        "Functions: {{ tools | tojson }}",
        "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        "ipython: {{ m.content | tojson }}",
    ),
    "mistral": _template(
        _MISTRAL_TOOLS,
        "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}",
        _MISTRAL_RESULT,
    ),
    "mistral-named": _template(
        _MISTRAL_TOOLS,
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        _MISTRAL_RESULT,
    ),
}
MARKERS = {
    "hermes": ["<tool_call>", "</tool_call>"],
    "llama3": ["<|python_tag|>"],
    "mistral": ["[TOOL_CALLS]"],
    "mistral-named": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
}


def save_tool_model(folder, family):
    """A random model. Its markers are tokens: ordinary ones for Hermes, as in Qwen, and else special."""
    import transformers

    folders.add_sentencepiece(folders.save_llama(folder, vocab_size=352))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKERS[family], special_tokens=family != "hermes")
    tokenizer.chat_template = TEMPLATES[family]
    tokenizer.save_pretrained(folder)
    return folder
