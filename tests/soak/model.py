"""A checkpoint for --random-weights that needs no download, and no slow import to write."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 320  # The ids past the tokenizer's have no text, as in many real checkpoints.
CONTEXT = 512


def save(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|end|>",
            "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}reply: ",
        },
        "config.json": {
            "model_type": "llama",
            "vocab_size": VOCAB,
            "max_position_embeddings": CONTEXT,
            "eos_token_id": tokenizer.token_to_id("<|end|>"),
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
