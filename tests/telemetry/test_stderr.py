"""Writing to standard error never waits, and every line is either written whole or counted."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from slotline.server.telemetry.stderr import Stderr

from tests.serving import wait_until

LINES = [f"{number:0999}\n" for number in range(6000)]


@pytest.mark.parametrize("blocking", [True, False])
def test_an_unread_pipe_keeps_the_first_lines_and_counts_the_rest(caplog, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    stderr = Stderr(writer)
    stderr.writelines(LINES)
    kept = len(LINES) - stderr.lost_lines
    assert 4000 < kept < 4400
    with open(reader) as pipe, ThreadPoolExecutor() as threads:  # noqa: PTH123
        reading = threads.submit(pipe.readlines)
        wait_until(lambda: f"{stderr.lost_lines} lines of this log were lost" in caplog.text)
        stderr.write("\udc80 again\n")
        wait_until(lambda: not stderr._held)
        os.close(writer)
        assert reading.result() == [*LINES[:kept], "\\udc80 again\n"]


def test_lines_for_a_reader_that_has_gone_are_counted():
    reader, writer = os.pipe()
    os.close(reader)
    stderr = Stderr(writer)
    stderr.writelines(LINES[:3])
    wait_until(lambda: stderr.lost_lines == 3)
    os.close(writer)
