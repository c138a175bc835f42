"""A real S3 server on 127.0.0.1, which is moto's, with dummy keys."""

import logging
import secrets
import threading
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest

KEY, SECRET = "dummy-key", "dummy-secret"


class Server:
    """It keeps its objects while it is down.

    `before` is called with each method and path, and may give a status to answer with. `after` is
    called in the same way once the answer is made, and before it is sent.
    """

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self._application = DomainDispatcherApplication(create_backend_app)
        self.before = self.after = lambda method, path: None
        self.port, self._server = 0, None
        self.start()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}

    def _serve(self, environment, respond):
        method, path = environment["REQUEST_METHOD"], environment["PATH_INFO"]
        if status := self.before(method, path):
            environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        answer = self._application(environment, respond)
        self.after(method, path)
        return answer

    def reset(self):
        self.before = self.after = lambda method, path: None
        self.start()

    def start(self):
        from werkzeug.serving import make_server

        if self._server is None:
            self._server = make_server("127.0.0.1", self.port, self._serve, threaded=True)
            self.port = self._server.server_port
            threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()
            self._server = None


class Bucket:
    """A new bucket, seen through s3fs alone."""

    def __init__(self, server):
        self.server, self.options, self.name = server, server.options, f"b{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}"
        self.system = fsspec.filesystem("s3", use_listings_cache=False, **self.options)
        self.system.mkdir(self.name)

    def keys(self, prefix=""):
        found = self.system.find(f"{self.name}/{prefix}")
        return [key.removeprefix(f"{self.name}/{prefix}").lstrip("/") for key in found]

    def read(self, key):
        return self.system.cat_file(f"{self.name}/{key}")

    def write(self, key, content):
        self.system.pipe_file(f"{self.name}/{key}", content)

    def download(self, prefix, directory):
        for key in self.keys(prefix):
            Path(directory, key).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, key).write_bytes(self.read(f"{prefix}/{key}"))
        return Path(directory)


ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@contextmanager
def serving():
    """A client that is given no options finds this server too, and so reaches no other."""
    pytest.importorskip("moto")
    # fsspec reuses clients, and one without options would still have an earlier server's port.
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        server = Server()
        server.environment = {**ENVIRONMENT, "AWS_ENDPOINT_URL": server.endpoint}
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            yield server
        finally:
            server.stop()
