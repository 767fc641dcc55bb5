import pytest

from lm_assets.inference.asking import server_run
from lm_assets_tests.chat_server import ChatServer


@pytest.fixture
def server(monkeypatch):
    """It answers in capitals."""
    monkeypatch.setattr(server_run, "FIRST_PAUSE", 0.002)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with ChatServer(str.upper) as running:
        yield running
