"""A tiny checkpoint that needs no download, and in which every token of the context moves the next one."""

import json
import shutil

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 517  # as in tests/models/tiny.py. The ids past the tokenizer's have no text.
CONTEXT = 512

_SMALLEST = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
# It indents tools, as Llama 3.1's does.
_TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}{{ documents }}
{%- for m in messages %}{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}{% if add_generation_prompt %}assistant: {% endif %}"""


def save(folder, name=None, context=CONTEXT):
    """`name` is one of tests/models/tiny.py's. By default it is a Llama of one layer, the quickest."""
    from tests.models import tiny  # The client processes need no torch.

    if name is None:
        tiny.random_model("llama", _SMALLEST).save_pretrained(folder)
    else:
        shutil.copytree(tiny.tiny(name).folder, folder, dirs_exist_ok=True)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    config = json.loads((folder / "config.json").read_text())
    config |= {"max_position_embeddings": context, "eos_token_id": tokenizer.token_to_id("<|end|>")}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink(missing_ok=True)
    return folder
