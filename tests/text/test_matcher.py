import asyncio
import random
import re
from unittest import mock

import numpy as np
import pytest
from slotline.server.text.constraints import matcher as matching
from slotline.server.text.constraints.compiler import Compiler
from slotline.server.text.constraints.kinds import Regex
from slotline.server.text.constraints.matcher import Matcher, Vocabulary

OPTIONS = '%llguidance {"no_forcing": true}\n'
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


def test_the_masks_of_a_step_are_computed_in_one_parallel_call():
    vocabulary = Vocabulary([bytes([byte]) for byte in range(128)] + [b"</s>"], [128], [128]).index()
    words = [f"a{chr(code)}" for code in range(ord("b"), ord("z"))]
    matchers = [Matcher(vocabulary, f'{OPTIONS}start: "{word}"', "field") for word in words]
    for matcher in matchers[1:]:
        matcher.advance(ord("a"))
    matchers[0].advance(ord("?"))  # which its grammar forbids
    with mock.patch.object(
        matching, "fill_next_token_bitmask_par", wraps=matching.fill_next_token_bitmask_par
    ) as fill:
        masks = [int.from_bytes(matcher.mask, "little") for matcher in matchers[1:]]
    assert fill.call_count == 1
    assert masks == [1 << ord(word[1]) for word in words[1:]]
    with pytest.raises(RuntimeError, match="the constraint failed"):
        _ = matchers[0].mask
