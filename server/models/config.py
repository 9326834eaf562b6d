"""Turns the content of a config.json into transformers' config, which fills in defaults and old spellings."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig


def parse_config(settings: dict[str, Any]) -> PreTrainedConfig:
    """A type that transformers has no class for gets a plain config: a checkpoint's own code never runs."""
    model_type = settings["model_type"]
    # The mapping is lazy, and its `get` finds nothing.
    kind = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    arguments = copy.deepcopy(settings)
    for section in (arguments, arguments.get("text_config") or {}):
        _complete_rope_scaling(section)
    config: PreTrainedConfig = kind(**arguments)
    return config


def _complete_rope_scaling(settings: dict[str, Any]) -> None:
    """Model cards say to add `rope_scaling`, and transformers then forgets `rope_parameters`, theta too."""
    if not (scaling := settings.get("rope_scaling")):
        return
    if "type" in scaling:  # the old name, which would lose to a default under the new one
        scaling.setdefault("rope_type", scaling["type"])
    saved = settings.get("rope_parameters") or {}
    same_type = scaling.get("rope_type") in (None, saved.get("rope_type"))
    for name, value in saved.items():
        # A dict holds one layer type's parameters, which the family's config class merges by itself.
        if name in ("rope_theta", "partial_rotary_factor") or (same_type and not isinstance(value, dict)):
            scaling.setdefault(name, value)
