"""Tiny random models that see, each with a processor, a tokenizer of numbered words, and a chat template."""

import functools
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from .tiny import _GEMMA4, _GEMMA4_SMALL, _RECIPES, Tiny, _root, random_model

IMAGE_ID = 500
_ENCODER = {"hidden_size": 32, "intermediate_size": 48}
_QWEN = {"patch_size": 4, "num_position_embeddings": 16, "num_heads": 2, **_ENCODER}
_QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 3000}}
QWEN_NAMES = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA4_TEXT = _GEMMA4 | _GEMMA4_SMALL | {"use_bidirectional_attention": "vision"}
# The recipe, changes to it and its encoder, the processor, the special tokens, and an image in the template.
_KINDS = {
    "qwen3.5": ("qwen3.5-multimodal", {}, _QWEN, ("Qwen2VL", _QWEN_PROCESSOR), QWEN_NAMES, QWEN_IMAGE),
    "qwen3-vl": ("qwen3-vl", {}, _QWEN, ("Qwen2VL", _QWEN_PROCESSOR), QWEN_NAMES, QWEN_IMAGE),
    "gemma3": (
        "gemma3-multimodal",
        {"mm_tokens_per_image": 16},
        _ENCODER | {"image_size": 32},
        ("Gemma3", {"size": {"height": 32, "width": 32}}),
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
    ),
    "gemma4": (
        "gemma4-small-multimodal",
        {"text_config": _GEMMA4_TEXT},
        _ENCODER | {"head_dim": 32, "position_embedding_size": 256, "pooling_kernel_size": 2},
        ("Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        ["<|image|>", "<|image>", "<image|>"],
        "<|image|>",
    ),
    "smolvlm": (
        "smolvlm",
        {},
        _ENCODER | {"image_size": 16},
        ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        ["<image>", "<fake_token_around_image>", "<global-img>", *_TILES],
        "<image>",
    ),
}
NAMES = list(_KINDS)
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %} </s> "
    "{% endfor %}assistant"
)


def save_tokenizer(folder, names, image):
    words = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", "system", *"abcdefghijklmnopqrstuvwxyz_"]
    words += [f"w{n}" for n in range(len(words), IMAGE_ID)] + names
    backend = Tokenizer(models.WordPiece({word: at for at, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([*words[:4], *names])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", image)
    tokenizer.save_pretrained(folder)


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@dataclass(frozen=True)
class Seeing(Tiny):
    processor: object = None

    @torch.inference_mode()
    def answer_logprobs(self, prompt, images, answer):
        ids, inputs, kind = torch.tensor([[*prompt, *answer[:-1]]]), {}, self.oracle.config.model_type
        if images:
            made = self.processor([images] if kind == "idefics3" else images, return_tensors="pt")
            inputs = {name: values for name, values in made.items() if not name.startswith("num_")}
            inputs["pixel_values"] = inputs["pixel_values"].to(self.oracle.dtype)
            if kind != "idefics3":
                inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (
                    ids == IMAGE_ID
                ).long()
        self.oracle.model.rope_deltas = None
        logits = self.oracle(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 :]
        return logits.float().log_softmax(-1)[range(len(answer)), answer]


@functools.cache
def seeing(name):
    recipe, changes, encoder, (kind, settings), names, image = _KINDS[name]
    model_type, config = _RECIPES[recipe]
    config = config | changes | {"vision_config": config["vision_config"] | encoder}
    config |= {"image_token_index" if name == "gemma3" else "image_token_id": IMAGE_ID}
    config["text_config"] = config["text_config"] | {"max_position_embeddings": 512}
    oracle, folder = random_model(model_type, config), Path(_root().name, f"seeing-{name}")
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    oracle.save_pretrained(folder)
    processor.save_pretrained(folder)
    save_tokenizer(folder, names, image)
    return Seeing(folder, oracle, processor)
