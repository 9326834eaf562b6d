import os
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import pytest

from tests.e2e.conftest import bare_folder, tiny_folder  # noqa: F401
from tests.serving import serve
from tests.telemetry.collector import Collector


@contextmanager
def serve_with(env, folder, *flags):
    """The variables are set only while it starts, so that other tests do not see them."""
    with ExitStack() as running:
        with mock.patch.dict(os.environ, env):
            server = running.enter_context(serve(folder, "--device", "cpu", *flags))
        yield server


@contextmanager
def serve_traced(protocol, folder, *flags, env=None):
    """Its `collector` receives what it exports."""
    with (
        closing(Collector(protocol)) as collector,
        serve_with(collector.env | (env or {}), folder, *flags) as server,
    ):
        server.collector = collector
        yield server


@pytest.fixture(scope="module")
def traced(bare_folder):  # noqa: F811
    flags = ("--served-name", "bare", "--kv-slots", 512, "--max-running", 2, "--http", "127.0.0.1:0")
    with serve_traced("grpc", bare_folder, *flags) as server:
        yield server
