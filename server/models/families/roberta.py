"""RoBERTa and XLM-RoBERTa: BERT, with positions that start after the padding token's id."""

from typing import Any

from ..spec import EncoderSpec
from ..tensor_names import TensorNames
from . import bert


def spec(config: Any) -> EncoderSpec:
    return bert.spec(config, first_position=config.pad_token_id + 1)


def tensor_names(config: Any) -> TensorNames:
    head = {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}
    return TensorNames(bert.PARTS | head, r"roberta\.", bert.UNUSED)
