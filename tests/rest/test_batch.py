import json
from pathlib import Path

from slotline.server.cli import app
from typer.testing import CliRunner

from tests.manual import blocks, each

SAMPLE = Path(__file__).parents[1] / "client/samples/requests.jsonl"


def run(web, file, output):
    arguments = ["batch", str(file), "--output", str(output), "--url", f"http://{web.grpc.http}"]
    code = CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code
    return code, {
        line["custom_id"]: line["response"] for line in map(json.loads, output.read_text().splitlines())
    }


def test_each_line_has_what_its_route_answers(web, tmp_path):
    code, responses = run(web, SAMPLE, tmp_path / "out")
    assert (code, [responses[name]["status_code"] for name in ("sky", "café", "bad")]) == (1, [200, 200, 400])
    for request in map(json.loads, SAMPLE.read_bytes().splitlines()):
        expected = web.http.post(request["url"], json=request["body"]).json()
        key = "error" if "error" in expected else "choices"
        assert responses[request["custom_id"]]["body"][key] == expected[key]


@each(blocks("json"), '"method": "POST"')
def test_the_manuals_file_runs(web, example, tmp_path):
    (tmp_path / "in").write_text(example)
    code, responses = run(web, tmp_path / "in", tmp_path / "out")
    assert (code, len(responses)) == (0, example.count("\n"))
