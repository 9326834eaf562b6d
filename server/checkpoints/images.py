"""A checkpoint's image processor and image encoder: transformers' own, with the checkpoint's weights."""

import copy
import hashlib
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import StartupError
from ..models.memory import Picture
from ..models.vision import Vision
from .checkpoint import Checkpoint
from .tensor_files import TensorFiles

log = logging.getLogger(__name__)

_MOST_TOKENS = {"cuda": 4096, "cpu": 1024}  # of one tile, for a family whose tiles grow with the image
_LANGUAGE_AND_SOUND = ("language_model", "text_model", "audio_tower", "embed_audio")
_NESTING = re.compile(r"^model\.|vision_model\.")  # which differs between versions of transformers
# cuDNN's attention compiles a plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ImageEncoder:
    def __init__(
        self, checkpoint: Checkpoint, vision: Vision, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Its weights are random until `load`."""
        self.vision = vision
        self.between_layers: Callable[[], None] = lambda: None
        self._dtype, self._device = dtype, device
        settings = checkpoint.image_settings()
        name = str(settings.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
        if (kind := getattr(transformers, f"{name}Pil", None)) is None:
            raise StartupError(f"The image processor {name} is not supported. Serve with --no-images.")
        self._processor = kind.from_dict(settings)
        self._options = vision.options(self._processor, _MOST_TOKENS[device.type])
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(copy.deepcopy(checkpoint.config), dtype=dtype)  # type: ignore[no-untyped-call]
        for part in _LANGUAGE_AND_SOUND:
            setattr(model, part, None)
        self._model: Any = model.to_empty(device=device).eval()
        self._model.initialize_weights()  # which also fills the buffers that no checkpoint holds
        for module in self._model.modules():
            if isinstance(module, transformers.GradientCheckpointingLayer):
                module.register_forward_pre_hook(lambda *_: self.between_layers())

    def load(self, files: TensorFiles) -> bool:
        """False if the checkpoint has none of its tensors, or has them quantized."""
        stored, own = {_NESTING.sub("", name): name for name in files.paths}, self._model.state_dict()
        found = {name: stored.get(_NESTING.sub("", name)) for name in own}
        for name, source in found.items():
            values = None if source is None else files.read(source)
            if (
                values is None
                or values.shape != own[name].shape
                or values.itemsize < 2
                or not values.is_floating_point()
            ):
                log.warning(
                    "Images are refused: the checkpoint has no plain tensor for the encoder's %s", name
                )
                return False
            own[name].copy_(values)
        return True

    def prepare(self, image: Image.Image) -> tuple[str, list[Picture]]:
        """The text that stands for an RGB image, and its tiles. Any thread may call it."""
        digest = hashlib.sha256(repr(image.size).encode() + image.tobytes())
        made = self._processor([image], return_tensors="pt", **self._options)
        text, tiles = self.vision.cut(self._processor, made)
        pictures = []
        for inputs, tokens, columns in tiles:
            digest.update(b"next")
            narrow = {name: x.to(self._dtype) if x.is_floating_point() else x for name, x in inputs.items()}
            pictures.append(Picture(digest.digest(), narrow, tokens, columns, self.vision.filler))
        return text, pictures

    def encode(self, picture: Picture) -> Tensor:
        """[levels, tokens, hidden]."""
        with sdpa_kernel(_ATTENTION):
            inputs = {
                name: values.to(self._device, non_blocking=True) for name, values in picture.inputs.items()
            }
            output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        whole = [level if isinstance(level, Tensor) else level[0] for level in levels]
        return torch.stack([level.reshape(picture.tokens, -1) for level in whole]).to(self._dtype)

    def largest(self) -> Picture:
        side = 2048  # pixels: enough for any processor's largest tile
        return max(
            self.prepare(Image.new("RGB", (side, side), "white"))[1], key=lambda picture: picture.tokens
        )
