"""Who gives way in a full queue."""

import pytest
from slotline.server.errors import CallError
from slotline.server.generation.backlog import Backlog


def filled(*calls, tokens=10):
    """A call is named by its caller's letter and a number. Capitals have the higher priority."""
    backlog = Backlog(len(calls))
    for call in calls:
        assert hold(backlog, call, tokens=tokens) == []
    return backlog


def hold(backlog, *calls, tokens=10):
    caller = calls[0][0]
    return backlog.hold(dict.fromkeys(calls, tokens), caller.lower(), priority=caller.isupper())


def test_the_newest_of_the_lowest_priority_gives_way():
    backlog = filled("a1", "a2", "A3")
    assert [hold(backlog, call) for call in ("A4", "B1")] == [["a2"], ["a1"]]
    with pytest.raises(CallError, match="3 requests"):
        hold(backlog, "c1")


def test_callers_of_one_priority_end_with_equal_shares():
    backlog = filled("a1", "a2", "a3", "a4", "a5")
    assert [hold(backlog, call) for call in ("b1", "b2")] == [["a5"], ["a4"]]
    for call in ("b3", "a6"):
        with pytest.raises(CallError):
            hold(backlog, call)
    assert hold(backlog, "c1") == ["a3"]


def test_a_caller_that_holds_the_tokens_gives_way_as_one_that_holds_the_places():
    backlog = Backlog(4)
    hold(backlog, "a1", "a2", tokens=2048)
    assert hold(backlog, "b1") == ["a2"]
    assert backlog.tokens == 2058


def test_nobody_leaves_for_a_request_that_is_refused_all_the_same():
    backlog = filled("a1", "A2", "A3")
    with pytest.raises(CallError):
        hold(backlog, "A4", "A5")
    assert backlog.tokens == 30
    for call in ("a1", "A2", "A3"):
        backlog.release(call)
    assert (backlog.tokens, backlog._lanes) == (0, {})
