import asyncio
import random
import re

import numpy as np
from slotline.server.text.constraints.compiler import Compiler
from slotline.server.text.constraints.kinds import Regex

PATTERN = "[a-z ]{3}é🦒.{4}"


def test_any_walk_through_the_masks_spells_a_match(tokenizer):
    """For every kind of tokenizer, with ids beyond its last."""
    size = len(tokenizer.wrapped) + 37
    eos = tokenizer.wrapped.convert_tokens_to_ids("<|im_end|>" if size > 1000 else "</s>")
    compiler, chance = Compiler(tokenizer, size, frozenset([eos])), random.Random(0)
    for _ in range(20):
        matcher, ids = asyncio.run(compiler.compile(Regex(PATTERN), None, (), "constraint.regex", None)), []
        while True:
            assert len(matcher.mask) == 4 * -(-size // 32)
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little"))
            assert allowed.max() < len(tokenizer.wrapped)
            if (token := int(chance.choice(allowed))) == eos:
                break
            ids.append(token)
            matcher.advance(token)
        text = tokenizer.wrapped.decode(tokenizer.anchor + ids, clean_up_tokenization_spaces=False)
        assert re.fullmatch("a" + PATTERN, text)


def test_no_module_is_imported_from_the_working_folder(tokenizers, tmp_path, monkeypatch):
    for module in ("json", "llguidance"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    compiler = Compiler(tokenizers["sentencepiece"], 330, frozenset([2]))
    assert any(asyncio.run(compiler.compile(Regex("a"), None, (), "constraint.regex", None)).mask)
