"""A real S3 server on loopback."""

from contextlib import contextmanager

import httpx
import pytest


@contextmanager
def s3_folder(name):
    """The URL of an empty folder in a bucket. Meanwhile the environment names the server, and has dummy keys."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host, port = server.get_host_and_port()
    endpoint = f"http://{host}:{port}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        httpx.put(f"{endpoint}/bucket").raise_for_status()
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in environment.items():
                patch.setenv(variable, value)
            yield f"s3://bucket/{name}"
    finally:
        server.stop()
