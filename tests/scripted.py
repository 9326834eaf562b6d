"""Builds a tiny Llama checkpoint that answers any prompt with a given text, and then its EOS.

    build(folder, "<think>\\nHm.\\n</think>\\n\\nHello.", template, added=["<think>", "</think>"])
    build(folder, {"": "Hello.", "apple": "You said it."}, template)

With a dict, the script is the last one whose cue word occurs in the prompt, after a space; "" needs no cue.

Nothing is trained. In one layer, each attention head but one copies the token a fixed distance back, that one
finds the cue, and each feed-forward unit recognises one place in one script. So, as with a real model:
- a prompt that ends with the first tokens of the script is continued from there;
- when a constraint forbids the next token, the model loses its place. It then prefers to start again, then to
  end, then to close a string, an object or a list, and likes whitespace least.

Serve it in float32.
"""

import functools
import json
import math
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers.models import BPE

from tests.serving import SMOL

_BITS = 12  # in the code of a token or a cue
_HEAD = 32
_THETA = 1e6
_LARGE = 1e4  # a constant in every embedding, so large that RMSNorm is a fixed scale

# The residual stream: the constant, a cue's rank, its code, the cue found, the last tokens, the next token.
_CONSTANT, _RANK, _CUE, _FOUND, _PAST = 0, 1, 2, 2 + _BITS, 2 + 2 * _BITS


def build(
    folder,
    scripts,
    template=None,
    added=(),
    special=(),
    bos=None,
    eos="<|im_end|>",
    ends=(),
    confidence=40.0,
    common_tokens=None,
):
    """`added` and `special` become single tokens. `ends` are further EOS tokens, which may end a script.

    The script's token leads by about `confidence` logits: at 40 sampling gives the script too, and at 10 not.
    `common_tokens` keeps only that many of the vocabulary, whose size decides what a start and a step cost.
    """
    folder = Path(folder)
    tokenizer = _tokenizer(template, added, [*special, *ends], bos, eos, common_tokens)
    tokenizer.save_pretrained(folder)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    stops = tokenizer.convert_tokens_to_ids([eos, *ends])
    scripts = {"": scripts} if isinstance(scripts, str) else {"": scripts[""], **scripts}
    lines = [ids if ids and ids[-1] in stops else [*ids, stops[0]] for ids in map(encode, scripts.values())]
    used = {token: n for n, token in enumerate(sorted({token for line in lines for token in line}))}
    cues = [encode(" " + word) for word in list(scripts)[1:]]
    assert all(len(cue) == 1 and cue[0] not in used for cue in cues), "a cue is one token, in no script"

    window = next(size for size in range(8, 200) if all(_rules(line, size) for line in lines))
    votes = _PAST + window * _BITS  # where the next token is
    width, vocab = math.ceil((votes + len(used)) / window / 2) * window * 2, len(tokenizer)

    embedding, head = torch.zeros(vocab, width), torch.zeros(vocab, width)
    embedding[:, _CONSTANT], embedding[:, _bits(_CUE)] = _LARGE, _code(0)
    for n, (cue,) in enumerate(cues, 1):
        embedding[cue, _RANK], embedding[cue, _bits(_CUE)] = n, _code(n)
    for token, n in used.items():
        embedding[token, _bits(_PAST)], head[token, votes + n] = _code(n), confidence
    whitespace = [token for piece, token in tokenizer.get_vocab().items() if not piece.strip("ĠĊĉč")]
    head[whitespace, _CONSTANT] = -4 / _LARGE
    for liking, token in enumerate([*encode("]"), *encode("}"), *encode('"'), stops[0]], 1):
        head[token, _CONSTANT] = liking / _LARGE

    layer = _attention(window, width) | _feed_forward(lines, used, window, width)
    norms = ["model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm"]
    weights = {
        "model.embed_tokens": embedding,
        "lm_head": head,
        **{f"model.layers.0.{name}": weight for name, weight in layer.items()},
        **{name: torch.full([width], _LARGE / width**0.5) for name in norms},
    }
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=len(layer["mlp.up_proj"]),
        num_hidden_layers=1,
        head_dim=_HEAD,
        num_attention_heads=window,
        max_position_embeddings=4096,
        rope_theta=_THETA,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stops,
        dtype="float32",
        architectures=["LlamaForCausalLM"],
    ).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return folder


@functools.cache
def _first_tokens(count):
    """SmolLM2's first tokens, with the merges that make them."""
    model = json.loads(transformers.AutoTokenizer.from_pretrained(SMOL).backend_tokenizer.to_str())["model"]
    vocab = {piece: token for piece, token in model["vocab"].items() if token < count}
    return BPE(vocab, [(left, right) for left, right in model["merges"] if left + right in vocab])


def _tokenizer(template, added, special, bos, eos, common_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    if common_tokens:
        tokenizer.backend_tokenizer.model = _first_tokens(common_tokens)
    tokenizer.add_tokens([transformers.AddedToken(text, normalized=False, special=False) for text in added])
    marks = [transformers.AddedToken(t, normalized=False, special=True) for t in (*special, bos, eos) if t]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.eos_token, tokenizer.bos_token = eos, bos or tokenizer.bos_token
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


def _attention(window, width):
    """Head 0 finds the cue of the highest rank, and head n copies the token n places back."""
    q, k, v = (torch.zeros(window, _HEAD, width) for _ in range(3))
    out = torch.zeros(width, window, _HEAD)
    still = _HEAD // 2 - 1  # The slowest rotation is as good as none.
    q[0, still, _CONSTANT], k[0, still, _RANK] = 30 * _HEAD**0.5 / _LARGE, 1
    v[0, :_BITS, _bits(_CUE)] = out[_bits(_FOUND), 0, :_BITS] = torch.eye(_BITS)
    speeds = _THETA ** (-torch.arange(0, _HEAD, 2) / _HEAD)
    for back in range(1, window):
        turned = torch.cat([(back * speeds).cos(), -(back * speeds).sin()])
        q[back, :, _CONSTANT] = turned * 60 * _HEAD**0.5 / _LARGE
        k[back, : _HEAD // 2, _CONSTANT] = 1 / _LARGE
        v[back, :_BITS, _bits(_PAST)] = out[_bits(_PAST + back * _BITS), back, :_BITS] = torch.eye(_BITS)
    return {
        "self_attn.q_proj": q.flatten(0, 1),
        "self_attn.k_proj": k.flatten(0, 1),
        "self_attn.v_proj": v.flatten(0, 1),
        "self_attn.o_proj": out.flatten(1),
    }


def _feed_forward(lines, used, window, width):
    """Each unit matches a cue and the last tokens, and votes for the token that follows them."""
    rules = {(n, past): token for n, line in enumerate(lines) for past, token in _rules(line, window).items()}
    units, votes = math.ceil(len(rules) / 16) * 16, _PAST + window * _BITS
    gate, up, down = torch.zeros(units, width), torch.zeros(units, width), torch.zeros(width, units)
    for unit, ((n, past), token) in enumerate(rules.items()):
        gate[unit, _bits(_FOUND)] = 10 * _code(n)
        for back, seen in enumerate(reversed(past)):
            gate[unit, _bits(_PAST + back * _BITS)] = 10 * _code(used[seen])
        gate[unit, _CONSTANT] = (
            20 - 10 * _BITS * (len(past) + 1)
        ) / _LARGE  # 20 on a match, else -20 or less
        up[unit, _CONSTANT], down[votes + used[token], unit] = 1 / 20 / _LARGE, 1
        if past:  # The longest match takes back the vote of the next longest.
            shorter = next(rules[n, past[i:]] for i in range(1, len(past) + 1) if (n, past[i:]) in rules)
            down[votes + used[shorter], unit] -= 1
    return {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down}


def _bits(start):
    return slice(start, start + _BITS)


def _code(number):
    """Signs with a parity bit: the product of two different codes is at most _BITS - 4."""
    assert number < 1 << _BITS - 1
    bits = [number >> i & 1 for i in range(_BITS - 1)]
    return torch.tensor([*bits, sum(bits) % 2]) * 2.0 - 1


def _rules(ids, window):
    """{the last tokens: the next one}, or None if the window is too short to tell two places apart."""
    rules = {}
    for at, token in enumerate(ids):
        if rules.setdefault(tuple(ids[max(0, at - window) : at]), token) != token:
            return None
    return rules
