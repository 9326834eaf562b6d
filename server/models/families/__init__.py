"""One module for each family. None has a forward pass: see docs/models.md for how to add one."""

from typing import Any, Protocol

from ..quirks import Quirks
from ..spec import Spec
from ..tensor_names import TensorNames
from . import (
    baichuan,
    bert,
    bloom,
    chatglm,
    deepseek_v3,
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm,
    glm4_moe,
    glm4_moe_lite,
    gpt2,
    gpt_bigcode,
    gpt_neo,
    gpt_neox,
    gpt_oss,
    idefics3,
    llama,
    mistral,
    mistral3,
    mixtral,
    phi3,
    qwen,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    roberta,
    starcoder2,
    t5,
)


class Family(Protocol):
    """`config` is transformers' config of the text model, whose attributes differ by family.

    A family may also have `QUIRKS`, and `vision(config, spec)`, which takes the whole model's config.
    """

    def spec(self, config: Any) -> Spec: ...

    def tensor_names(self, config: Any) -> TensorNames: ...


# By config.json's model_type. Its `architectures` is not read, since the spelling has changed over time.
FAMILIES: dict[str, Family] = {
    "baichuan": baichuan,
    "bert": bert,
    "bloom": bloom,
    "chatglm": chatglm,
    "deepseek_v3": deepseek_v3,
    "gemma": gemma,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "glm": glm,
    "glm4": glm,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "gpt2": gpt2,
    "gpt_bigcode": gpt_bigcode,
    "gpt_neo": gpt_neo,
    "gpt_neox": gpt_neox,
    "gpt_oss": gpt_oss,
    "idefics3": idefics3,
    "llama": llama,
    "ministral3": mistral3,
    "mistral": mistral,
    "mistral3": mistral3,
    "mixtral": mixtral,
    "phi3": phi3,
    "qwen": qwen,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_text": qwen3_vl,
    "roberta": roberta,
    "starcoder2": starcoder2,
    "t5": t5,
    "xlm-roberta": roberta,
}


def quirks_of(model_type: str, tokenizer_class: str = "") -> Quirks:
    """Those of the family that this class of tokenizer comes from, if one does, else the model's."""
    known: dict[str, Quirks] = {
        name: family.QUIRKS for name, family in FAMILIES.items() if hasattr(family, "QUIRKS")
    }
    claims = (quirks for quirks in known.values() if tokenizer_class in quirks.tokenizer_classes)
    return next(claims, known.get(model_type, Quirks()))
