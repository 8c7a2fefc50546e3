import httpx
import pytest
from flow.harness import Api, eventually

from sluice.flows.server import PREFECT_APP, Child, free_port


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(scope="session")
def prefect_server(prefect_home):
    """The one server that these tests share."""

    port = free_port()
    env = {
        "PREFECT_HOME": str(prefect_home),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    }
    api = Api(f"http://127.0.0.1:{port}/api")

    def answers():
        assert server.process.poll() is None, f"the server ended: see {log.name}"
        try:
            return api.request("GET", "/health")
        except httpx.TransportError:
            return False

    with (prefect_home / "server.log").open("wb") as log:
        server = Child("sluice.flows.server", PREFECT_APP, "127.0.0.1", str(port), env=env, log=log)
    try:
        eventually(answers, "the Prefect server")
        yield api
    finally:
        server.stop()


@pytest.fixture
def api(prefect_server, prefect_home, monkeypatch):
    """Makes the commands of a test report to the shared server."""
    monkeypatch.setenv("PREFECT_HOME", str(prefect_home))
    monkeypatch.setenv("PREFECT_API_URL", prefect_server.url)
    return prefect_server
