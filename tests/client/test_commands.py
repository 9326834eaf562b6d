import json

import pytest
from slotline.client._health import summary
from slotline.v1 import inference_pb2 as pb

from .scripted import PATIENCE


def test_generate(slotline, smol):
    assert slotline(smol, "generate", "one, two, three,", "--stop", " five").stdout == " four,\n"
    result = slotline(
        smol, "generate", "-", "--json", input="one, two,", env={"SLOTLINE_MAX_NEW_TOKENS": "1"}
    )
    answer = json.loads(result.stdout)
    assert (answer["text"], answer["finish_reason"]) == (" three", "FINISH_REASON_LENGTH")


def test_generate_with_a_constraint(slotline, smol, tmp_path):
    def answer(*flags):
        return slotline(smol, "generate", "--chat", "What is the capital of France?", *flags).stdout

    assert answer("--choice", "Berlin", "--choice", "Paris") == "Paris\n"
    assert answer("--regex", "It is [A-Z][a-z]{4}") == "It is Paris\n"
    assert answer("--json-schema", ' {"const": [1, 2]}') == "[1, 2]\n"
    for option, content in {"--json-schema": '{"const": 7}', "--lark-grammar": 'start: "7"'}.items():
        (tmp_path / "form").write_text(f"{content}\n\n", encoding="utf-8-sig", newline="\r\n")
        assert answer(option, tmp_path / "form").split() == ["7"]  # The model spaces its JSON.


def test_a_constraint_that_cannot_be_sent_is_one_line(slotline, scripted, tmp_path):
    (tmp_path / "wide").write_text("{}", encoding="utf-16")
    for flags, complaint in [
        (["--regex", "a", "--choice", "a"], "only one of"),
        (["--json-schema", tmp_path / "absent"], "No such file"),
        (["--lark-grammar", tmp_path / "wide"], "is not UTF-8"),
    ]:
        result = slotline(scripted, "generate", "a", *flags)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert complaint in result.stderr


@pytest.mark.parametrize("command", ["generate a", "chat"])
def test_an_adapter_is_chosen_by_its_own_flag(slotline, scripted, command):
    for flags in (["--adapter", "sql"], []):
        slotline(scripted, *command.split(), *flags, input="a", env={"SLOTLINE_MODEL": "/what/is/served"})
    assert [request.model for request in scripted.requests] == ["sql", ""]


def test_abort(slotline, smol, client):
    with client.stream("one,", request_id="job", max_new_tokens=3000, ignore_eos=True) as stream:
        next(stream)
        assert slotline(smol, "abort", "job").stdout.startswith("aborted job, freeing ")
    again = slotline(smol, "abort", "job", "--json")
    assert (again.exit_code, json.loads(again.stdout)) == (1, {"aborted": False, "freed_kv_slots": 0})


def test_ps(slotline, smol, client):
    smol.wait_until_idle()
    with client.stream(
        [5, 6], request_id="a job", priority=-3, max_new_tokens=3000, ignore_eos=True
    ) as stream:
        next(stream)
        head, row = slotline(smol, "ps").stdout.splitlines()
        (listed,) = json.loads(slotline(smol, "ps", "--json").stdout)["requests"]
    assert head.split() == ["STATE", "PRIORITY", "PROMPT", "GENERATED", "AGE", "ID"]
    assert row.split()[:3] == ["running", "-3", "2"] and row.endswith("s  a job")
    assert (listed["request_id"], listed["running"]) == ("a job", True)


def test_health(slotline, smol):
    result = slotline(smol, "health")
    assert result.exit_code == 0
    assert "4,096 of 4,096 free" in result.stdout


def test_health_lists_tasks_and_adapters():
    model = pb.ModelInfo(
        context_length=8, tasks=["generate"], accepts_images=True, adapters=["sql", "support"]
    )
    lines = summary(pb.HealthResponse(model=model)).splitlines()
    assert lines[2:4] == ["tasks     generate, with images", "adapters  sql, support"]


def test_health_waits_for_serving_but_not_for_a_failed_server(slotline, scripted):
    scripted.states = [pb.SERVER_STATE_LOADING] * 3 + [pb.SERVER_STATE_SERVING]
    assert slotline(scripted, "health").exit_code == 1
    assert slotline(scripted, "health", "--wait", PATIENCE).exit_code == 0
    scripted.states = [pb.SERVER_STATE_FAILED, pb.SERVER_STATE_SERVING]
    assert slotline(scripted, "health", "--wait", PATIENCE).exit_code == 1


@pytest.mark.parametrize("command", ["generate a", "chat", "abort a", "health --wait 0.2", "bench single"])
def test_no_server_is_one_line(slotline, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = slotline("unix:absent", *command.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("error: cannot reach unix:absent")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["a", "--temperature", -1], "INVALID_ARGUMENT: "),
        (["\udcff"], "UTF-8"),
        (["a", "--stop", "\udcff"], "UTF-8"),
    ],
)
def test_a_refusal_is_one_line(slotline, smol, arguments, complaint):
    result = slotline(smol, "generate", *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert complaint in result.stderr
