"""Converts tekken.json, which is all of the tokenizer in some of Mistral's checkpoints."""

import json
from pathlib import Path
from typing import Any

FILE = "tekken.json"

# Early files do not list theirs. Without this, transformers would need mistral-common, which caps numpy.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)

# Such a checkpoint has no template either: the file's version names a format that Mistral's library writes.
_CHAT_VERSIONS = {"v7": 7, "v11": 11, "v13": 13}
_CHAT_TEMPLATE = """
{%- set users = messages | selectattr("role", "eq", "user") | list %}
{{- "<s>" }}
{%- for message in messages %}
  {%- if message.role == "system" %}
    {{- "[SYSTEM_PROMPT]" ~ message.content ~ "[/SYSTEM_PROMPT]" }}
  {%- elif message.role == "user" %}
    {%- if tools and message is sameas users[0 if version == 13 else -1] %}
      {{- "[AVAILABLE_TOOLS]" ~ tools | tojson ~ "[/AVAILABLE_TOOLS]" }}
    {%- endif %}
    {{- "[INST]" ~ message.content ~ "[/INST]" }}
  {%- elif message.role == "assistant" %}
    {{- message.content or "" }}
    {%- for call in message.tool_calls or [] %}
      {%- set name, arguments = call.function.name, call.function.arguments %}
      {%- if version == 7 %}
        {{- "[TOOL_CALLS][" if loop.first else ", " }}
        {{- {"name": name, "arguments": arguments, "id": call.id} | tojson ~ ("]" if loop.last else "") }}
      {%- else %}
        {{- "[TOOL_CALLS]" ~ name ~ ("[CALL_ID]" ~ call.id if version == 11 else "") }}
        {{- "[ARGS]" ~ arguments | tojson }}
      {%- endif %}
    {%- endfor %}
    {{- "</s>" }}
  {%- elif message.role == "tool" %}
    {{- "[TOOL_RESULTS]" ~ (message.tool_call_id ~ "[TOOL_CONTENT]" if version < 13 else "") }}
    {{- message.content ~ "[/TOOL_RESULTS]" }}
  {%- else %}
    {{- raise_exception("The roles are system, user, assistant and tool.") }}
  {%- endif %}
{%- endfor %}"""


def convert(content: dict[str, Any], target: Path) -> dict[str, Any]:
    """Writes `target`, a tokenizer.json. Returns what its tokenizer_config.json would say."""
    from tokenizers.processors import TemplateProcessing
    from transformers.integrations.mistral.tokenizer import MistralConverter

    if not content.get("special_tokens"):
        listed = [{"rank": rank, "token_str": text} for rank, text in enumerate(_FIRST_SPECIAL_TOKENS)]
        content = content | {"special_tokens": listed}
    (source := target.with_name(FILE)).write_text(json.dumps(content))
    backend = MistralConverter(str(source)).converted()
    source.unlink()
    backend.post_processor = TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    backend.save(str(target))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    if version := _CHAT_VERSIONS.get(content["config"].get("version")):
        settings["chat_template"] = f"{{% set version = {version} %}}{_CHAT_TEMPLATE}"
    return settings
