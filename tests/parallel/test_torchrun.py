"""Two torchrun nodes on this machine, and what one GPU can show of the rest."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
import torch.distributed as dist
from slotline.server import cli
from slotline.server.engine import startup
from slotline.server.parallel.group import Ranks
from typer.testing import CliRunner

from tests.models.test_families import converse, error_ratio
from tests.models.tiny import tiny
from tests.serving import PATIENCE, ServerProcess, serve, serve_command

from .test_one_machine import CPU, assert_matches


@contextmanager
def two_nodes(folder, model, *flags):
    """Yields the server, whose process is the first node's torchrun, and the second node's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = []
    try:
        for node in range(2):
            torchrun = ["-m", "torch.distributed.run", "--nnodes", "2", "--node-rank", str(node)]
            torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "slotline.server"]
            with (folder / "log").open("ab") as log:
                command = serve_command(model, "--tensor-parallel", 2, *flags, entry=torchrun)
                nodes.append(subprocess.Popen(command, stdout=log, stderr=log))
        server = ServerProcess(nodes[0], folder / "log")
        with server.channel:
            server.wait_for_log("grpcurl")
            yield server, nodes[1]
    finally:
        for node in nodes:
            if node.poll() is None:
                for process in psutil.Process(node.pid).children():
                    process.kill()
                node.kill()
                node.wait()


def test_two_nodes_match_one_rank_and_fail_together(tmp_path):
    model = tiny("gemma2")
    with two_nodes(tmp_path, model.folder, *CPU) as (server, second):
        assert_matches(server, model)
        (leader,) = psutil.Process(server.process.pid).children()
        leader.kill()
        assert server.process.wait(PATIENCE) != 0
        assert second.wait(PATIENCE) != 0


def test_the_flag_must_match_torchruns_processes():
    names = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "TORCHELASTIC_RESTART_COUNT": "0"}
    result = CliRunner().invoke(cli.app, ["serve"], env=names | {"TORCHELASTIC_RUN_ID": "none"})
    assert result.exit_code == 2
    assert "it must be 4" in result.output


GPU = ("--device", "cuda", "--dtype", "bfloat16", "--kv-slots", 1024, "--max-running", 4, "--step-tokens", 32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-biased", "qwen3-moe"])
def test_two_ranks_share_a_gpu_over_gloo(tmp_path, name):
    model = tiny(name)
    with two_nodes(tmp_path, model.folder, *GPU) as (server, _):
        assert "use gloo" in server.log
        exchanges = converse(server, encoder_decoder=False)
    assert error_ratio(exchanges, exact=model, rounded=model.cast(torch.bfloat16)) <= 1.5


@pytest.mark.gpu
def test_graphs_hold_the_collectives_of_nccl(monkeypatch):
    model, build, captured = tiny("llama-biased"), startup.build_engine, []
    all_reduce = dist.all_reduce

    def noted(x, group):
        captured.append((dist.get_backend(group), torch.cuda.is_current_stream_capturing()))
        all_reduce(x, group=group)

    def build_with_one_rank(checkpoint, options, _):
        return build(checkpoint, options, Ranks(dist.HashStore(), 0, 1, torch.device("cuda", 0), sys.exit))

    monkeypatch.setattr(dist, "all_reduce", noted)
    monkeypatch.setattr(startup, "build_engine", build_with_one_rank)
    with serve(model.folder, *GPU) as server:
        exchanges = converse(server, encoder_decoder=False)
    assert captured[0] == ("nccl", False)  # to connect
    assert set(captured[1:]) == {("nccl", True)}
    assert error_ratio(exchanges, exact=model, rounded=model.cast(torch.bfloat16)) <= 1.5
