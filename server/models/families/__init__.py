"""One module for each family. None has a forward pass: see docs/models.md for how to add one."""

from typing import Any, Protocol

from ..layout import Layout
from ..spec import DecoderSpec, EncoderDecoderSpec
from . import llama


class Family(Protocol):
    """`config` is transformers' config of the text model, whose attributes differ by family."""

    def spec(self, config: Any) -> DecoderSpec | EncoderDecoderSpec: ...

    def layout(self, config: Any) -> Layout: ...


# By config.json's model_type. Its `architectures` is not read, since the spelling has changed over time.
FAMILIES: dict[str, Family] = {
    "llama": llama,
}
