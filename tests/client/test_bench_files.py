import json

import pytest
from slotline.client._bench.files import read_requests
from slotline.client._errors import CommandError

RECORDS = [
    {"prompt": "caf\u00e9\u2028au lait", "max_new_tokens": 3, "source": "ignored"},
    {"token_ids": [1, 2], "prompt": None, "max_new_tokens": 4.0},
    {"messages": [{"role": "user", "content": "Hi"}], "max_new_tokens": 5},
]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def tokenize(text, special):
        return [0] * special + [len(word.encode()) for word in text.split()]

    def read(data, limit=None, max_new_tokens=None):
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_requests(tmp_path / "file", tokenize, 10, limit, max_new_tokens)

    return read


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        "\n" + LINES.replace("\n", "\r\n\r\n") + "\r\n",
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=["plain", "crlf and blank lines", "bom", "utf-16", "array", "indented"],
)
def test_the_ways_that_people_save_requests(read, data):
    text, ids, chat = read(data)
    assert (text.prompt, ids.tokens.ids, chat.chat.messages[0].content) == (
        RECORDS[0]["prompt"],
        [1, 2],
        "Hi",
    )
    assert [request.max_new_tokens for request in (text, ids, chat)] == [3, 4, 5]


def test_flags_cut_the_file_and_set_the_length(read):
    assert [request.max_new_tokens for request in read('{"prompt": "a"}\n' + LINES, 2, 9)] == [9, 9]


def test_a_line_may_carry_a_schema(read):
    free, constrained = read('{"prompt": "a"}\n{"prompt": "a", "json_schema": {"type": "null"}}', None, 9)
    assert (free.HasField("constraint"), constrained.constraint.json_schema) == (False, '{"type": "null"}')


def test_sharegpt_takes_each_first_exchange_that_fits(read, capsys):
    conversations = [
        [("system", "s"), ("human", "a bb"), ("gpt", "c d e"), ("human", "later"), ("gpt", "f")],
        [("gpt", "cut off"), ("User", "half \ud83d"), ("chatgpt", "g")],
        [],
        [("human", "unanswered")],
        [("human", "long " * 9), ("gpt", "h")],
    ]
    records = [
        {"conversations": [{"from": who, "value": text} for who, text in turns]} for turns in conversations
    ]
    requests = read(json.dumps(records))
    assert [(r.tokens.ids, r.max_new_tokens) for r in requests] == [([0, 1, 2], 3), ([0, 4, 1], 1)]
    assert "skipped 3 conversations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"prompt,max_new_tokens", "not JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'"text"', "expected a JSON object"),
        (b'{"text": "a"}', "exactly one of"),
        (b'{"prompt": "a", "max_tokens": 1}', "pass --max-new-tokens"),
        (b'{"prompt": "a", "max_new_tokens": 1.5}', "whole number"),
        (b'{"prompt": "a", "max_new_tokens": 1e99}', "max_new_tokens"),
        (b'{"prompt": "\\ud83d", "max_new_tokens": 1}', "surrogates"),
        (b'{"token_ids": "1 2", "max_new_tokens": 1}', "a list of token ids"),
        (b'{"token_ids": [-1], "max_new_tokens": 1}', "out of range"),
        (b'{"messages": [{"text": "a"}], "max_new_tokens": 1}', "text"),
        (b'{"prompt": "a", "max_new_tokens": 1, "json_schema": 1}', "must be an object"),
        (b'{"conversations": ["a"]}', "must be a list of"),
    ],
)
def test_a_bad_line_is_named(read, line, complaint):
    with pytest.raises(CommandError, match=f"file, line 5: .*{complaint}"):
        read(LINES.encode() + b"\n\n" + line + b"\n")


def test_an_empty_file_is_refused(read):
    with pytest.raises(CommandError, match="holds no requests"):
        read("\n")
