import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from slotline.client import launch

from tests import folders
from tests.manual import blocks, each
from tests.serving import wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return folders.save_llama(tmp_path_factory.mktemp("launch"), vocab_size=330)


def servers(parent=None):
    children = psutil.Process(parent).children()
    return [c for c in children if c.status() != "zombie" and "slotline.server.launched" in c.cmdline()]


def test_it_serves_privately_with_the_flags_and_stops_when_the_block_raises(folder, monkeypatch):
    monkeypatch.setenv("SLOTLINE_HTTP", "127.0.0.1:0")
    monkeypatch.setenv("SLOTLINE_API_KEY_FILE", "absent")
    flags = {"kv_slots": 96, "alias": ["a", "-b"], "no_prefix_cache": True, "revision": None}
    with (
        pytest.raises(ZeroDivisionError),
        launch(folder, device="cpu", random_weights=False, **flags) as client,
    ):
        assert client.health().load.total_kv_slots == 96
        for name in ("a", "-b"):
            answer = client.generate([1, 2, 3], model=name, max_new_tokens=4, ignore_eos=True)
            assert (len(answer.token_ids), answer.usage.cached_prompt_tokens) == (4, 0)
        (server,) = servers()
        assert server.net_connections("inet") == []
        private = Path(client.target.removeprefix("unix:")).parent
        assert stat.S_IMODE(private.stat().st_mode) == 0o700
        raise ZeroDivisionError
    assert not server.is_running() and not private.exists()


def test_a_failure_to_start_is_raised_with_its_cause(folder):
    with pytest.raises(RuntimeError, match="use --max-context"), launch(folder, max_model_len=8):
        pass
    with pytest.raises(TypeError, match="takes no listen"), launch(folder, listen="127.0.0.1:0"):
        pass
    with pytest.raises(TimeoutError), launch(folder, timeout=0):
        pass
    assert servers() == []


def test_the_server_stops_when_its_parent_is_killed(folder):
    code = "import sys, slotline.client as c\nwith c.launch(sys.argv[1], kv_slots=64): print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code, folder], **pipes) as parent:
        assert parent.stdout.readline() == b"\n"
        (server,) = servers(parent.pid)
        parent.kill()

    def has_ended():
        try:
            return server.status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


@each(blocks("python"), r"launch\(")
def test_the_manuals_example(example, capsys):
    exec(example, {})
    assert capsys.readouterr().out == " four,\n"
