"""A server's states, from loading to draining or failing, as its callers see them."""

import threading

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import proto_reflection_descriptor_database as reflection
from slotline.server.app import lifecycle, loading
from slotline.server.engine.runner.sampler import Sampler
from slotline.server.errors import StartupError
from slotline.server.generation.generator import State
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import tokenizer_pb2

from tests.e2e.helpers import ENDLESS, Steps, refused
from tests.serving import PATIENCE, joined, serve, wait_until

SMALL = ("--device", "cpu", "--kv-slots", 16384)


def probes(server):
    """Whether grpc.health.v1 calls the server, the inference service and liveness SERVING."""
    check = health_pb2_grpc.HealthStub(server.channel).Check
    names = ("", "slotline.v1.InferenceService", "liveness")
    return [check(health_pb2.HealthCheckRequest(service=name)).status == 1 for name in names]


def broken(*_):
    raise RuntimeError("the device is gone")


def test_health_and_reflection_describe_the_server(tiny):
    health = tiny.health()
    assert (health.state, probes(tiny)) == (pb.SERVER_STATE_SERVING, [True, True, True])
    sizes = {"context_length": 8192, "vocab_size": 49152, "has_chat_template": True, "tasks": ["generate"]}
    assert health.model == pb.ModelInfo(
        name="tiny", architecture="llama", device="cpu", dtype="float32", **sizes
    )
    assert health.version
    assert len(health.load.ListFields()) == 5
    database = reflection.ProtoReflectionDescriptorDatabase(tiny.channel)
    for service in ("slotline.v1.InferenceService", "slotline.v1.TokenizerService", "grpc.health.v1.Health"):
        assert service in database.get_services()
        assert database.FindFileContainingSymbol(service).service


def test_health_answers_while_the_model_loads(bare_folder, monkeypatch):
    go, load = threading.Event(), loading._load
    monkeypatch.setattr(loading, "_load", lambda *given: go.wait(PATIENCE) and load(*given))
    with serve(bare_folder, *SMALL, wait=False) as server:
        assert (server.health().state, probes(server)) == (pb.SERVER_STATE_LOADING, [False, False, True])
        assert server.health().model == pb.ModelInfo(name=str(bare_folder))
        with refused("UNAVAILABLE", "loading"):
            server.generate(**ENDLESS)
        with refused("UNAVAILABLE", "loading"):
            server.tokenizer.Tokenize(tokenizer_pb2.TokenizeRequest(prompt="Hello"))
        assert not server.abort("job").aborted
        go.set()
        wait_until(lambda: all(probes(server)))
        assert server.generate(max_new_tokens=1, **ENDLESS).token_ids


def test_a_model_that_cannot_generate_is_never_serving(bare_folder, monkeypatch):
    monkeypatch.setattr(Sampler, "forward", broken)
    with pytest.raises(StartupError, match=r"cannot generate.*device is gone"), serve(bare_folder, *SMALL):
        pass


def test_a_step_that_raises_fails_its_own_calls_and_the_server_goes_on(bare, steps):
    request = ENDLESS | {"max_new_tokens": 5}
    expected = bare.generate(**request).token_ids
    steps.hold_at(2)
    victim = bare.stream(**request)
    steps.wait_until_held()
    queued = bare.enqueue(**request)
    steps.error = RuntimeError("out of luck")
    steps.resume()
    with refused("INTERNAL", "its log has the cause"):
        list(victim)
    assert next(queued).token_ids == expected
    assert all(probes(bare))


def test_a_lost_device_ends_every_call_and_the_server(bare_folder, monkeypatch):
    with serve(bare_folder, *SMALL, "--max-running", 1) as server, Steps(server) as steps:
        calls = [server.stream(**ENDLESS), server.submit(**ENDLESS)]
        wait_until(
            lambda: server.health().load.waiting_requests == 1 == server.health().load.running_requests
        )
        monkeypatch.setattr(server.server.engine._runner, "recover", broken)
        steps.error = RuntimeError("illegal address")
        with refused("UNAVAILABLE", "failed"):
            list(calls[0])
        assert calls[1].code().name == "UNAVAILABLE"
        server.finished.result(PATIENCE)
        assert server.server.generator.state is State.FAILED


def test_draining_lets_live_calls_finish_and_refuses_new_ones(bare_folder):
    with serve(bare_folder, *SMALL, "--drain-seconds", PATIENCE) as server, Steps(server) as steps:
        steps.hold_at(1)
        finishing, aborted = (
            server.stream(max_new_tokens=20, **ENDLESS),
            server.enqueue(request_id="job", **ENDLESS),
        )
        finishing.initial_metadata()
        server.stop()
        wait_until(lambda: probes(server) == [False, False, True])
        assert server.health().state == pb.SERVER_STATE_DRAINING
        with refused("UNAVAILABLE", "draining"):
            server.generate(**ENDLESS)
        steps.resume()
        assert len(joined(finishing).token_ids) == 20
        assert server.abort("job").aborted
        assert next(aborted).finish_reason == pb.FINISH_REASON_ABORTED
        server.finished.result(PATIENCE)


def test_a_drained_server_keeps_refusing_until_its_callers_have_moved_on(bare_folder, monkeypatch):
    for name in ("_QUIET_SECONDS", "_LINGER_SECONDS"):
        monkeypatch.setattr(lifecycle, name, PATIENCE)
    with serve(bare_folder, *SMALL, "--drain-seconds", PATIENCE) as server:
        server.generate(max_new_tokens=1, **ENDLESS)
        server.stop()
        wait_until(lambda: server.health().state == pb.SERVER_STATE_DRAINING)
        for _ in range(20):
            with refused("UNAVAILABLE", "draining"):
                server.generate(**ENDLESS)


@pytest.mark.parametrize(("seconds", "signals"), [(0, 1), (PATIENCE, 2)])
def test_the_time_limit_or_a_second_signal_ends_live_calls(bare_folder, seconds, signals):
    with serve(bare_folder, *SMALL, "--drain-seconds", seconds) as server, Steps(server) as steps:
        steps.hold_at(1)
        call = server.submit(**ENDLESS)
        steps.wait_until_held()
        for _ in range(signals):
            server.stop()
        with refused("UNAVAILABLE", "draining"):
            call.result()


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_a_second_server_cannot_take_the_address(bare_folder, tmp_path_factory, kind):
    address = "127.0.0.1:0" if kind == "tcp" else f"unix:{tmp_path_factory.mktemp('s')}/socket"
    with serve(bare_folder, *SMALL, "--listen", address) as first:
        with pytest.raises(StartupError, match="in use"), serve(bare_folder, "--listen", first.target):
            pass
        assert first.generate(max_new_tokens=1, **ENDLESS).token_ids


@pytest.mark.parametrize("address", ["50051", "127.0.0.1", "127.0.0.1:65536", ":1"])
def test_a_malformed_address(bare_folder, address):
    with pytest.raises(StartupError, match="must be HOST:PORT"), serve(bare_folder, "--listen", address):
        pass
