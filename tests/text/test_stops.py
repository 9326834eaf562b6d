from hypothesis import given, settings
from hypothesis import strategies as st
from slotline.server.text.stops import StopScanner


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    strings=st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    pieces=st.lists(st.text("abc", max_size=3), max_size=8),
    muted=st.integers(0, 3),
)
def test_it_agrees_with_searching_the_whole_text(strings, pieces, muted):
    scanner, text, sent = StopScanner(strings), "", ""
    for index, piece in enumerate(pieces):
        known, text = len(text), text + piece
        scanner.add(piece, may_match=index >= muted)
        sent += scanner.take(final=False)
        new_matches = [
            (start, string)
            for string in strings
            for start in range(len(text))
            if text.startswith(string, start) and start + len(string) > known and index >= muted
        ]
        if new_matches:
            start, string = min(new_matches)
            assert (scanner.match, sent + scanner.take(final=True)) == (string, text[:start])
            return
        assert not scanner.match
        held = text.removeprefix(sent)
        assert not held or any(string.startswith(held) and string != held for string in strings)
    assert sent + scanner.take(final=True) == text


def scan(strings, *pieces):
    """A piece in angle brackets is a special token."""
    scanner = StopScanner(strings)
    for piece in pieces:
        if not scanner.match:
            scanner.add("", True, special=piece) if piece.startswith("<") else scanner.add(piece, True)
    return scanner.take(final=True), scanner.match


def test_a_special_token_matches_only_a_string_that_spells_it_whole():
    assert scan(["\n<s>user"], "a\n", "<s>", "user", "b") == ("a", "\n<s>user")
    assert scan(["\n<s>user"], "a\n", "<s>", "us", "b") == ("a\nusb", "")
    assert scan(["\n<s>user"], "a\n", "<s>") == ("a\n", "")
    assert scan(["s", "<s>user"], "a", "<s>", "b") == ("ab", "")
    assert scan(["ab"], "a", "<s>", "b") == ("", "ab")
