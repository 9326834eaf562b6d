"""Runs the manual's examples. Those that need grpcurl or curl are in tests/interop."""

import re
import shlex
import subprocess
from pathlib import Path

import grpc
import pytest
import typer
from slotline.client import Client
from slotline.server import cli
from slotline.v1 import inference_pb2 as pb
from typer.testing import CliRunner

from tests.manual import PAGES, ROOT, aimed_at, blocks, commands, each
from tests.serving import SMOL, serve, settings_from

MINI, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def server():
    with serve(SMOL, "--device", "cpu", "--http", "127.0.0.1:0", "--kv-slots", 128) as server:
        yield server


@each(blocks("python"), r"(?s)^(?!.*(tools=|rerank|photo)).*(Client|OpenAI|Anthropic)\(")
def test_python_examples_print_an_answer(server, example, capsys):
    exec(aimed_at(server, example), {"__name__": __name__})
    assert len(capsys.readouterr().out.split()) >= 2


@each(blocks("python"), "tools=")
def test_the_tools_example_gets_a_call_though_the_template_has_no_tools(example, capsys):
    with serve(SMOL, "--device", "cpu", "--http", "127.0.0.1:0", "--kv-slots", 512) as server:
        exec(aimed_at(server, example), {})
    assert "".join(capsys.readouterr().out.split()).startswith('get_weather{"city":"Oslo"}')


@each(blocks("python"), "rerank")
def test_the_retrieval_example_answers_from_the_right_document(server, example, capsys):
    with serve(MINI, "--device", "cpu") as embedder, serve(MARCO, "--device", "cpu") as reranker:
        example = example.replace("127.0.0.1:50061", embedder.target).replace(
            "127.0.0.1:50062", reranker.target
        )
        exec(aimed_at(server, example), {})
    assert "9" in capsys.readouterr().out


@each(blocks("python"), "service_config")
def test_the_retrying_channel_connects(server, example, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {"grpc": grpc, "Path": Path, "target": server.target}
    exec(example, names)
    with names["channel"], Client(channel=names["channel"]) as client:
        assert client.health().state == pb.SERVER_STATE_SERVING


@each(blocks("python"), "def spec")
def test_the_family_is_quoted_from_its_source(example):
    assert (ROOT / "server/models/families/qwen3.py").read_text().endswith(example)


@each(blocks("lark"), "start")
def test_the_grammar_constrains(server, example):
    answer = server.generate(prompt="A sum:", constraint={"lark_grammar": example}, max_new_tokens=32)
    assert re.fullmatch(r"\d+([+-]\d+){1,3}", answer.text)


@each(blocks("json"), "conversations")
def test_the_request_file_runs(server, example, tmp_path):
    (tmp_path / "requests").write_text(example)
    arguments = ["bench", str(tmp_path / "requests"), "--target", server.target, "--max-new-tokens", "2"]
    result = CliRunner().invoke(cli.app, arguments, env={"PYTHONSAFEPATH": None})  # restored afterwards
    assert re.search(r"output tokens +8\b", result.stdout), result.output


@each(commands(), r"slotline(\.server)? (serve|generate|chat|ps|abort|health|batch|bench)\b")
def test_slotline_takes_the_commands_flags(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in re.findall(r"\w+\.(?:pem|key|jpg)", example):
        Path(file).touch()
    name, *arguments = shlex.split(
        re.split(r"slotline(?:\.server)? (?=[a-z]+\b)", example)[-1], comments=True
    )
    if name == "serve":
        assert settings_from(*arguments).model
    else:
        assert typer.main.get_command(cli.app).commands[name].make_context(name, arguments).args == []


@each(commands(), r"^make ")
def test_make_has_the_target(example):
    subprocess.run([*shlex.split(example, comments=True), "--dry-run"], cwd=ROOT, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*\]\((docs/.*)\) \|", PAGES[0].read_text(), re.MULTILINE)) == {
        f"docs/{page.name}" for page in PAGES[1:]
    }
