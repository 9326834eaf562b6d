import re

import pytest
import typer
from slotline.server import cli
from slotline.server.app.vllm_flags import ADVICE
from typer.testing import CliRunner

OURS = {
    flag for parameter in typer.main.get_command(cli.app).commands["serve"].params for flag in parameter.opts
}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("m --max-model-len 4096 --port=8000", ["--max-context", "--http"]),
        ("m --max_num_seqs 8", ["--max-running"]),
        ("m -tp 2", ["--tensor-parallel"]),
    ],
)
def test_one_error_names_our_flag_for_each_of_vllms(arguments, named):
    result = CliRunner().invoke(cli.app, ["serve", *arguments.split()], env={"COLUMNS": "200"})
    assert result.exit_code == 2
    assert re.findall(r"is vLLM's: use (\S+)", result.stderr) == named


def test_the_advice_names_only_flags_that_exist_and_hides_none():
    assert set(re.findall(r"--[a-z-]+", " ".join(ADVICE.values()))) <= OURS
    assert not OURS & ADVICE.keys()
