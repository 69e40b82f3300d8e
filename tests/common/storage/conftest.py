import uuid

import pytest

from support.buckets import s3_server


@pytest.fixture
def server():
    with s3_server(uuid.uuid4().hex) as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The waits between attempts are noted here, and take no time."""
    noted = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": noted.append}))
    return noted
