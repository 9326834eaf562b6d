"""Tiny checkpoints and tokenizers, saved in the forms that users have them."""

import base64
import json
import shutil
from pathlib import Path

import sentencepiece
import transformers
from huggingface_hub import hf_hub_download

from tests.serving import SMOL

SMOL_VOCAB = 49152


def write_json(path, content):
    path.write_text(json.dumps(content))


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text(encoding="utf-8"))
    write_json(path, {key: value for key, value in content.items() if key not in drop} | changes)


def save_config(folder, vocab_size=SMOL_VOCAB, **settings):
    """Enough to serve with --random-weights."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {
        "vocab_size": vocab_size,
        "max_position_embeddings": 8192,
        "eos_token_id": 2,
        **sizes,
        **settings,
    }
    transformers.LlamaConfig(**config).save_pretrained(folder)
    return Path(folder)


def save_llama(folder, **settings):
    """Its weights are large enough that every token of the context changes the next one."""
    save_config(folder, initializer_range=0.3, **settings)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder)).save_pretrained(folder)
    return Path(folder)


def add_smol_tokenizer(folder, names=("tokenizer.json", "tokenizer_config.json")):
    for name in names:
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    return folder


def add_sentencepiece(folder, **settings):
    """A model trained as LLaMA's was, and no tokenizer.json. It has 330 pieces."""
    lines = [
        "The sky is blue, and the sea is green.",
        "a user says hello to the system",
        "one two three four",
    ]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines * 20),
            model_writer=file,
            model_type="bpe",
            vocab_size=330,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
        )
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True} | settings,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


_PIECES_CODE = """
import sentencepiece
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **kwargs):
        self.pieces = sentencepiece.SentencePieceProcessor(vocab_file)
        super().__init__(**kwargs)

    vocab_size = property(lambda self: len(self.pieces))

    def get_vocab(self):
        return {self.pieces.id_to_piece(i): i for i in range(self.vocab_size)}

    def _tokenize(self, text):
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.pieces.id_to_piece(index)

    def convert_tokens_to_string(self, tokens):
        return self.pieces.decode(tokens)
"""

_BYTES_CODE = """
import base64
import tiktoken
from transformers import PreTrainedTokenizer

class QWenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "own.tiktoken"}

    def __init__(self, vocab_file, **kwargs):
        with open(vocab_file) as lines:
            self.ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
        special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
        self.special_tokens = {name: i for i, name in enumerate(special, len(self.ranks))}
        self.names = {i: token for token, i in (self.ranks | self.special_tokens).items()}
        self.encoding = tiktoken.Encoding(
            "own", pat_str=r" ?\\S+|\\s", mergeable_ranks=self.ranks, special_tokens=self.special_tokens
        )
        super().__init__(**kwargs)

    vocab_size = property(lambda self: len(self.names))

    def __len__(self):
        return len(self.names)

    def get_vocab(self):
        return self.ranks

    def tokenize(self, text, allowed_special="all", **kwargs):
        ids = self.encoding.encode(text, allowed_special=allowed_special, disallowed_special=())
        return [self.names[i] for i in ids]

    def convert_tokens_to_ids(self, tokens):
        ids = self.ranks | self.special_tokens
        return ids.get(tokens) if isinstance(tokens, (str, bytes)) else [ids[token] for token in tokens]

    def _convert_id_to_token(self, index):
        return self.names[index]

    def _decode(self, token_ids, skip_special_tokens=False, **kwargs):
        return self.encoding.decode([i for i in token_ids if i < len(self.ranks) or not skip_special_tokens])
"""

_ROLES_CODE = """
class Roles(Own):
    roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    vocab_size = property(lambda self: len(self.pieces) + len(self.roles))

    def get_vocab(self):
        return {self._convert_id_to_token(i): i for i in range(self.vocab_size)}

    def _convert_token_to_id(self, token):
        if token in self.roles:
            return len(self.pieces) + self.roles.index(token)
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index):
        extra = index - len(self.pieces)
        return self.roles[extra] if extra >= 0 else self.pieces.id_to_piece(index)

    def _pad(self, inputs, max_length, padding_strategy, pad_to_multiple_of, return_attention_mask):
        return inputs
"""
_SPECIAL_PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def _own_class(name):
    return {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"tokenization_own.{name}", None]}}


def add_python_pieces(folder):
    """A checkpoint's own code around SentencePiece, of the kind that Baichuan and ChatGLM have."""
    (folder / "tokenization_own.py").write_text(_PIECES_CODE)
    return add_sentencepiece(folder, **_SPECIAL_PIECES, **_own_class("Own"))


def add_python_roles(folder):
    """As ChatGLM 3's: only the code knows of the four roles' tokens, which follow the 330 pieces."""
    (folder / "tokenization_own.py").write_text(_PIECES_CODE + _ROLES_CODE)
    return add_sentencepiece(folder, **_SPECIAL_PIECES, **_own_class("Roles"))


def add_python_bytes(folder):
    """A checkpoint's own code around tiktoken, whose tokens are bytes, of the kind that Qwen 1 has."""
    (folder / "tokenization_own.py").write_text(_BYTES_CODE)
    tokens = [bytes([byte]) for byte in range(256)] + [b"\xf0\x9f", b" \xf0\x9f", b"is", b" is"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "own.tiktoken").write_text("".join(lines))
    write_json(folder / "tokenizer_config.json", _own_class("QWenTokenizer"))
