"""The published ways of storing a quantized model, one maker's to a module."""

from collections.abc import Callable
from typing import Any

from ...errors import StartupError
from ..files import Files
from . import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from .format import Format, Unsupported

_METHODS: dict[str, Callable[[Any], Format]] = {
    "awq": awq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "fbgemm_fp8": fp8.parse,
    "fp8": fp8.parse,
    "gptq": gptq.parse,
    "modelopt": modelopt.parse,
    "mxfp4": mxfp4.parse,
}


def format_of(files: Files, settings: dict[str, Any]) -> Format | None:
    """`settings` is config.json. None if the model is not quantized."""
    try:
        if (config := _config(files, settings)) is None:
            return None
        method = str(config.get("quant_method") or "a method that it does not name").lower()
        if method not in _METHODS:
            raise Unsupported(method)
        return _METHODS[method](config)
    except Unsupported as error:
        raise StartupError(
            f"{files.source} is quantized with {error}, which is not supported. Use the model's float32, "
            "bfloat16 or float16 checkpoint, perhaps with --quantize, or one in AWQ, GPTQ, "
            "compressed-tensors, NVFP4, MXFP4 or FP8."
        ) from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"The quantization_config of {files.source} is not valid: {error!r}") from error


def _config(files: Files, settings: dict[str, Any]) -> dict[str, Any] | None:
    text = settings.get("text_config") or {}
    config: dict[str, Any] | None = (
        settings.get("quantization_config")
        or text.get("quantization_config")
        or settings.get("compression_config")
        or settings.get("quantization")
    )
    if not config and files.has("hf_quant_config.json"):
        config = files.json("hf_quant_config.json") | {"quant_method": "modelopt"}
    if not config and files.has("quantize_config.json"):  # AutoGPTQ's, from before transformers had one
        config = {"quant_method": "gptq"} | files.json("quantize_config.json")
    if not config:
        return {} if settings.get("quantization_bit") else None
    if "quant_method" not in config and ("producer" in config or "quant_algo" in config):
        return config | {"quant_method": "modelopt"}
    return config
