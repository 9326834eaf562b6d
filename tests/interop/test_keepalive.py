"""A caller that goes silent without closing its connection."""

import json
import signal
import subprocess

import pytest
from slotline.server.rpc import listener

from tests.e2e.helpers import ENDLESS, Steps, live_call
from tests.interop.programs import find
from tests.interop.replicas import FLAGS, outcomes
from tests.serving import serve, wait_until

pytestmark = pytest.mark.interop


def test_a_frozen_caller_loses_its_slots(folder, monkeypatch):
    sooner = [(name, value // 20 if name.endswith("_ms") else value) for name, value in listener._OPTIONS]
    sooner.append(("grpc.http2.bdp_probe", 0))  # Its pings would find the caller out too, at this moment.
    monkeypatch.setattr(listener, "_OPTIONS", sooner)
    with serve(folder, *FLAGS) as server:
        request = json.dumps(ENDLESS | {"request_id": "job"})
        method = "slotline.v1.InferenceService/GenerateStream"
        command = [find("grpcurl"), "-plaintext", "-d", request, server.target, method]
        with Steps(server) as steps:
            steps.hold_at(2)  # so that the request cannot end by itself
            with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
                try:
                    assert caller.stdout.readline()
                    call = live_call(server, "job")
                    caller.send_signal(signal.SIGSTOP)
                    wait_until(lambda: call.aborting, "the server to give up on the caller")
                finally:
                    caller.kill()
        server.wait_until_idle()
        assert outcomes(server) == ["cancelled"]
