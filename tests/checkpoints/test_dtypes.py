import logging

import pytest
import torch
from slotline.server.checkpoints import dtypes
from slotline.server.errors import StartupError
from torch import bfloat16, float16, float32

from tests.models.direct import edited_copy, load
from tests.models.tiny import tiny


@pytest.mark.parametrize(
    ("device", "cpu_has_bfloat16", "saved", "overflows", "expected"),
    [
        ("cpu", True, bfloat16, False, bfloat16),
        ("cpu", False, bfloat16, False, float32),
        ("cpu", True, float16, False, float32),
        ("cpu", True, float32, False, float32),
        ("cpu", True, None, False, float32),
        ("cuda", False, bfloat16, False, bfloat16),
        ("cuda", False, float32, False, bfloat16),
        ("cuda", False, float16, False, float16),
        ("cuda", False, float16, True, bfloat16),
    ],
)
def test_auto(device, cpu_has_bfloat16, saved, overflows, expected, monkeypatch):
    monkeypatch.setattr(dtypes, "_cpu_has_bfloat16", lambda: cpu_has_bfloat16)
    assert dtypes.choose_dtype("auto", saved, overflows, torch.device(device)) == expected


@pytest.mark.parametrize("name", ["t5", "gemma2", "gemma3"])
def test_float16_is_refused_where_it_overflows(name):
    with pytest.raises(StartupError, match="overflow float16"):
        load(tiny(name).folder, dtype="float16")


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_choice_follows_the_config_and_is_logged(key, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dtypes, "_cpu_has_bfloat16", lambda: True)
    edited_copy(tiny("llama").folder, tmp_path, drop=["dtype"], **{key: "bfloat16"})
    with caplog.at_level(logging.INFO, "slotline"):
        assert load(tmp_path, dtype="auto").dtype == bfloat16
    assert "in bfloat16 on cpu" in caplog.text
