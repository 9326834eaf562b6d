import threading
from types import SimpleNamespace

import pytest
from slotline.server.engine.engine import Engine
from slotline.server.engine.request import Request
from slotline.server.engine.slack import Slack

from tests.serving import PATIENCE

from .fake_runner import FakeRunner, new_scheduler


def after_steps(slack, count, spare):
    for _ in range(count):
        slack.spend(spent := slack.affordable())
        slack.record(late=spent >= spare, waited=max(0, spare - spent))
    return slack.affordable()


@pytest.mark.parametrize(("spare", "affordable"), [(0.001, 0), (0.009, 0.006), (0.3, 0.008)])
def test_launches_are_put_off_by_a_bounded_share_of_the_spare_time(spare, affordable):
    assert after_steps(Slack(), 100, spare) == pytest.approx(affordable)


def test_one_late_launch_stops_it_for_a_while():
    slack = Slack()
    after_steps(slack, 100, 0.009)
    assert after_steps(slack, 1, 0.002) == 0
    assert after_steps(slack, 15, 0.009) == 0
    assert after_steps(slack, 1, 0.009) > 0


def test_a_request_that_answers_a_token_joins_the_very_next_step():
    first, second, steps = Request([1, 2], max_new_tokens=9), Request([3], max_new_tokens=1), []
    runner = FakeRunner(True, fails=lambda: False, done=lambda: True, before_step=steps.append)
    engine = Engine(None, new_scheduler(slots=64, rows=2, step_tokens=8), runner)
    # It would wait for an hour, were it not for the arrival.
    engine._slack = SimpleNamespace(
        affordable=lambda: 3600 * (len(steps) == 2), spend=lambda seconds: None, record=lambda *_, **__: None
    )
    ended = threading.Event()

    def deliver(report):
        if first in report.tokens and len(steps) == 2:
            engine.submit(second)
        if first in report.endings:
            ended.set()

    engine.submit(first)
    engine.start(deliver)
    assert ended.wait(PATIENCE)
    engine.stop()
    assert [chunk.sequence.request for chunk in steps[2].admitted] == [second]
