"""`slotline chat`, through a pipe and through a terminal."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

from slotline.v1 import inference_pb2 as pb

from .scripted import PATIENCE, until_cancelled

UP, LEFT, START, ALT_ENTER, CTRL_C, CTRL_D = b"\x1b[A", b"\x1b[D", b"\x01", b"\x1b\r", b"\x03", b"\x04"
TAKES_PASTES, PASTE = b"\x1b[?2004h", b"\x1b[200~%b\x1b[201~"  # The first comes with each new prompt.
DIM = b"\x1b[2m%b\x1b[0m"


class Terminal:
    def __init__(self, keyboard, process):
        self.keyboard, self.process, self._unread = keyboard, process, b""

    def read_to(self, text):
        while text not in self._unread:
            assert select.select([self.keyboard], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self.keyboard, 1024)
        seen, _, self._unread = self._unread.partition(text)
        return seen

    def type(self, keys):
        """At the next prompt."""
        self.read_to(TAKES_PASTES)
        self.read_to(b">>>")
        os.write(self.keyboard, keys)


@contextmanager
def chat(server, **streams):
    keyboard, screen = pty.openpty()
    # A test run in the background inherits an ignored SIGINT.
    code = "import signal; signal.signal(2, signal.default_int_handler); from slotline.server import cli"
    process = subprocess.Popen(
        [sys.executable, "-c", f"{code}; cli.main()", "chat", "--target", server.target],
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        **{"stdin": screen, "stdout": screen, "stderr": screen} | streams,
    )
    try:
        yield (terminal := Terminal(keyboard, process))
        terminal.type(CTRL_D)
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(screen)


def turns(request):
    return [(message.role, message.content) for message in request.chat.messages]


def thinks(request, context):
    yield pb.GenerateResponse(reasoning="Hm")
    yield pb.GenerateResponse(reasoning=", so.", text="Yes")


def test_each_line_of_a_pipe_is_a_message(slotline, scripted):
    lines = "\ufeffa\r\n\nb"
    result = slotline(scripted, "chat", "--system", "s", "--max-new-tokens", 3, "--json", input=lines)
    assert [json.loads(line)["text"] for line in result.stdout.splitlines()] == ["xxx", "xxx"]
    assert turns(scripted.requests[1]) == [
        ("system", "s"),
        ("user", "a"),
        ("assistant", "xxx"),
        ("user", "b"),
    ]


def test_history_editing_and_pasted_lines(scripted):
    typed = {
        b"wrld" + LEFT * 3 + b"o": "world",
        UP + START + b"hello ": "hello world",
        PASTE % "def f():\r\n\r\n    é\r".encode() + b"Why?": "def f():\n\n    é\nWhy?",
        b"  one" + ALT_ENTER + b"two": "  one\ntwo",
    }
    with chat(scripted) as terminal:
        terminal.type(b"never sent" + CTRL_C)
        for keys in typed:
            terminal.type(keys + b"\r")
    assert [turns(request)[-1][1] for request in scripted.requests] == list(typed.values())


def test_the_thought_is_dim_and_apart_and_goes_back_with_its_answer(scripted):
    scripted.answer = thinks
    with chat(scripted) as terminal:
        terminal.type(b"first\r")
        assert terminal.read_to(b"Yes").endswith(DIM % b"Hm" + DIM % b", so." + b"\r\n\r\n")
        terminal.type(b"second\r")
    said = scripted.requests[1].chat.messages[1]
    assert (said.reasoning, said.content) == ("Hm, so.", "Yes")


def test_a_file_gets_only_the_answers(scripted, tmp_path):
    scripted.answer = thinks
    with (tmp_path / "answers").open("w") as file, chat(scripted, stdout=file) as terminal:
        terminal.type(b"first\r")
    assert (tmp_path / "answers").read_text() == "Yes\n"


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(scripted):
    def answer(request, context):
        yield pb.GenerateResponse(text=f"part {next(numbers)}")
        until_cancelled(context)

    scripted.answer, numbers = answer, count(1)
    with chat(scripted) as terminal:
        for number, line in enumerate([b"first\r", b"second\r"], 1):
            terminal.type(line)
            terminal.read_to(b"part %d" % number)
            terminal.process.send_signal(signal.SIGINT)
    assert turns(scripted.requests[1]) == [("user", "first"), ("assistant", "part 1"), ("user", "second")]
