"""An S3 server of our own on loopback."""

import re
import threading
from contextlib import contextmanager

from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from pyarrow import fs
from werkzeug.serving import WSGIRequestHandler, make_server

# Dummy credentials and a region keep the AWS SDK from asking a metadata address for them.
AWS_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}


class _Silent(WSGIRequestHandler):
    def log(self, *arguments):
        pass


class S3:
    """`before_request(method, path)` sees each request, and may return True to refuse it."""

    def __init__(self):
        self.before_request = lambda method, path: False
        self.keys = set()  # the access keys that have signed a request
        self._app = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self, threaded=True, request_handler=_Silent)
        self.filesystem, _ = fs.FileSystem.from_uri(self.uri("bucket") + "&allow_bucket_creation=1")

    def __call__(self, environ, start_response):
        self.keys.update(re.findall(r"Credential=(\w+)", environ.get("HTTP_AUTHORIZATION", "")))
        if self.before_request(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("403 Forbidden", [("Content-Length", "0")])
            return []
        return self._app(environ, start_response)

    def uri(self, path):
        endpoint = f"127.0.0.1:{self.server.port}"
        return f"s3://{path}?endpoint_override={endpoint}&scheme=http&region=us-east-1"

    def files(self, path):
        selector = fs.FileSelector(path, allow_not_found=True, recursive=True)
        found = self.filesystem.get_file_info(selector)
        return sorted(info.path.removeprefix(f"{path}/") for info in found if info.is_file)


@contextmanager
def s3_server(monkeypatch):
    """Yields an `S3` that has the bucket "bucket"."""
    for name, value in AWS_VARIABLES.items():
        monkeypatch.setenv(name, value)
    s3_backends.reset()  # moto keeps its objects in the process, and not in a server
    s3 = S3()
    threading.Thread(target=s3.server.serve_forever, daemon=True).start()
    try:
        s3.filesystem.create_dir("bucket")
        yield s3
    finally:
        s3.server.shutdown()
