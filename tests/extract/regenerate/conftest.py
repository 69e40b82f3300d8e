import pytest

from support.regenerating import write_numbered_prompts
from support.servers import answered, scripted_server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def prompts(tmp_path):
    return write_numbered_prompts(tmp_path / "in.jsonl", 5)


@pytest.fixture(scope="session")
def server():
    with scripted_server(lambda request: answered(content=f"café {request.question}")) as url:
        yield url
