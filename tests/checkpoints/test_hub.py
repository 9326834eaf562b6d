"""Models by name, from a stand-in for the hub on loopback."""

import errno
import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import WeakFileLock
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.errors import StartupError
from slotline.server.text.tokenizer_loading import load_tokenizer

from tests import folders
from tests.models.direct import assert_matches, load
from tests.models.tiny import tiny
from tests.serving import serve

NAME, COMMIT = "org/tiny", "c0ffee00" * 5


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as NAME, unless `server.trouble` names a fault, or a file to refuse."""

    def do_GET(self):
        path, trouble = self.path.partition("?")[0], self.server.trouble
        commit = self.server.commit
        if trouble == "down":
            self.close_connection = True
        elif trouble == "busy":
            self.answer(503)
        elif NAME not in path:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("/revision/absent"):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/models/"):  # anyone may list a gated model's files
            files = [{"rfilename": name} for name in self.server.files]
            self.answer(200, body=json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode())
        elif trouble == "gated":
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        elif path.endswith(f"/{trouble}"):
            self.answer(503)
        else:
            *_, revision, name = path.split("/")
            body = self.server.files[name]
            if self.command == "GET":
                self.server.downloads.append(name)
            self.server.revisions.add(revision)
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if self.server.trouble == "cut" and "safetensors" in self.path else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny("llama").folder.iterdir()}
        server.files |= {"pytorch_model.bin": b"1", "consolidated.safetensors": b"2", "tokenizer.json": b"3"}
        server.trouble, server.downloads, server.revisions = None, [], set()
        server.commit = COMMIT
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_files_that_are_read_are_downloaded_and_from_one_commit(hub):
    checkpoint = Checkpoint.open(NAME, "v1")
    assert checkpoint.files.has("tokenizer.json") and not checkpoint.files.has("vocab.json")
    assert hub.downloads == ["config.json", "generation_config.json"]
    assert_matches(load(checkpoint), tiny("llama"))
    assert hub.downloads[2:] == ["model.safetensors"]
    assert hub.revisions == {"v1", COMMIT}


def test_refusals_come_before_the_weights_are_downloaded(hub):
    with pytest.raises(StartupError, match="free"):
        load(NAME, free_bytes=1000)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("trouble", ["down", "busy", "gated", "offline"])
def test_a_cached_copy_is_served_when_the_hub_is_not_there(hub, trouble, monkeypatch):
    load(NAME)
    hub.trouble = trouble
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    assert_matches(load(NAME), tiny("llama"))


@pytest.mark.parametrize(
    ("name", "revision", "trouble", "message"),
    [
        (NAME, None, "down", r"unreachable.*no cached copy"),
        (NAME, None, "busy", "HTTP 503"),
        (NAME, None, "gated", r"is gated.*HF_TOKEN"),
        ("org/tinny", None, None, "Check the spelling"),
        (NAME, "absent", None, "no revision 'absent'"),
    ],
)
def test_without_a_copy_the_cause_is_named(hub, name, revision, trouble, message):
    hub.trouble = trouble
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(name, revision)


def test_a_cached_copy_without_its_weights_blames_the_hub(hub):
    Checkpoint.open(NAME)
    hub.trouble = "down"
    with pytest.raises(StartupError, match=r"model.safetensors is missing.*did not answer"):
        load(NAME)


@pytest.mark.parametrize(("fault", "cause"), [("cut", "Check the network"), ("full", "Make room")])
def test_an_older_commit_serves_offline_until_the_newer_is_whole(hub, monkeypatch, tmp_path, fault, cause):
    def answer(trouble):
        hub.trouble = trouble
        with serve(NAME, "--device", "cpu", "--kv-slots", 64) as server:
            return server.generate(tokens={"ids": [5, 6, 7]}, max_new_tokens=4).token_ids

    del hub.files["tokenizer.json"]
    older = answer(None)
    hub.commit = "decaf000" * 5
    hub.files |= {path.name: path.read_bytes() for path in tiny("gemma").folder.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(StartupError, match=f"{cause}.*HF_HUB_OFFLINE=1"):
        sleep = time.sleep
        patch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.01)))  # between retries
        if fault == "full":
            Checkpoint.open(NAME)  # The small files fit.
            full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            patch.setattr(file_download, "http_get", mock.Mock(side_effect=full))
        answer(fault)
    assert answer("down") == older
    assert not list(tmp_path.rglob("*.incomplete"))
    assert older != answer(None) == answer("down")


def test_what_killed_downloads_left_is_removed_and_a_live_one_is_not(hub, tmp_path):
    cache = Checkpoint.open(NAME).files.folder.parents[1]
    for name in ("dead.1", "dead.2", "live.1"):
        (cache / "blobs" / f"{name}.incomplete").touch()
    with WeakFileLock(tmp_path / ".locks" / cache.name / "live.lock"):
        Checkpoint.open(NAME)
    assert [path.name for path in cache.rglob("*.incomplete")] == ["live.1.incomplete"]


@pytest.fixture
def hub_with_tokenizer(hub, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("tokenizer")
    folders.add_sentencepiece(folder)
    folders.write_json(folder / "added_tokens.json", {"<|end|>": 330})
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    del hub.files["tokenizer.json"]
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.01)))  # between retries
    return hub


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "added_tokens.json", "tokenizer_config.json", "generation_config.json"]
)
def test_nothing_is_served_without_a_file_that_the_hub_refuses(hub_with_tokenizer, name):
    def start(trouble):
        hub_with_tokenizer.trouble = trouble
        return load_tokenizer(Checkpoint.open(NAME), None, False)

    for trouble in (name, "busy"):  # The second start has only the part that the first one cached.
        with pytest.raises(StartupError, match=name):
            start(trouble)
    for trouble in (None, "busy"):
        tokenizer = start(trouble)
        assert tokenizer.wrapped.chat_template == "{{ messages }}"
        assert tokenizer.encode("<|end|>", add_special_tokens=True) == [1, 330]


def test_another_repositorys_tokenizer_is_whole_too(hub_with_tokenizer):
    checkpoint = Checkpoint.open(str(tiny("llama").folder))
    del hub_with_tokenizer.files["config.json"]
    hub_with_tokenizer.trouble = "chat_template.jinja"
    with pytest.raises(StartupError, match=r"chat_template\.jinja"):
        load_tokenizer(checkpoint, NAME, False)
    hub_with_tokenizer.trouble = None
    assert load_tokenizer(checkpoint, NAME, False).wrapped.chat_template == "{{ messages }}"


def test_the_model_named_again_as_the_tokenizer_keeps_its_revision(hub_with_tokenizer):
    load_tokenizer(Checkpoint.open(NAME, "v1"), NAME, False)
    assert hub_with_tokenizer.revisions == {"v1", COMMIT}
