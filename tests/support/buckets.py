"""A real S3 server on loopback, which can be made to misbehave."""

import logging
import threading
from contextlib import contextmanager

import httpx
import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


class Server:
    """`trouble(request, serve)` answers each request. `serve()` carries it out, and gives the proper response."""

    def __init__(self, name):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.url = f"s3://bucket/{name}"
        self.requests = []
        self.trouble = None
        self._s3 = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        request = Request(environ)
        self.requests.append(request)
        if self.trouble is None:
            return self._s3(environ, start_response)
        response = self.trouble(request, lambda: Response.from_app(self._s3, environ, buffered=True))
        return response(environ, start_response)

    def fail(self, times, answer, when=lambda request: True):
        """The next requests that `when` picks get `answer(serve)`."""
        left = iter(range(times))

        def trouble(request, serve):
            if when(request) and next(left, None) is not None:
                return answer(serve)
            return serve()

        self.trouble = trouble


def refusal(status, headers=None):
    return lambda serve: Response("<Error><Code>Refused</Code></Error>", status, headers)


def lost_reply(serve):
    """The request is carried out, but the client does not learn that."""
    serve()
    return Response(status=500)


def cut_off(serve):
    """The connection closes half way through the body."""
    whole = serve()
    body = whole.get_data()
    return Response(iter([body[: len(body) // 2]]), whole.status, whole.headers)


@contextmanager
def s3_server(name):
    """Its `url` is an empty folder in a bucket. Meanwhile the environment names the server, and has dummy keys."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(name)
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{listener.server_port}"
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
            yield server
    finally:
        listener.shutdown()


@contextmanager
def s3_folder(name):
    with s3_server(name) as server:
        yield server.url
