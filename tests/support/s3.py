"""An empty bucket on a real S3 server on loopback, behind a proxy that can stage an outage."""

import logging
import selectors
import socket
import threading
from contextlib import suppress

import boto3
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Proxy:
    """Passes TCP connections on to a port. `switch` takes `up`, `refuse`, or `hang`, in which no byte is answered."""

    def __init__(self, target_port):
        self._target_port = target_port
        self._mode = "refuse"
        self.port = 0
        self.switch("up")

    def switch(self, mode):
        was_listening = self._mode != "refuse"
        self._mode = mode
        if was_listening and mode == "refuse":
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        elif not was_listening and mode != "refuse":
            self._listener = socket.create_server(("127.0.0.1", self.port))
            self.port = self._listener.getsockname()[1]
            threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target_port)) as server:
            selector = selectors.PollSelector()
            selector.register(client, selectors.EVENT_READ)
            selector.register(server, selectors.EVENT_READ)
            while self._mode != "refuse":
                for key, _ in selector.select(0.5):
                    source = key.fileobj
                    data = source.recv(1 << 20)
                    if not data:
                        return
                    if self._mode == "up":
                        (server if source is client else client).sendall(data)


class Bucket:
    """Calling it with a path returns that path's URI. With `proxied`, the URI leads through `proxy`."""

    def __init__(self, proxied=False):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.refuse_uploads = False
        # If set, this takes a request's WSGI environment, and returns the HTTP status with which to fail it, or None.
        self.fail_with = None
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self._endpoint = f"127.0.0.1:{self._server.port}"
        self._name = f"bucket{self._server.port}"
        self._client = boto3.client("s3", endpoint_url=f"http://{self._endpoint}", region_name="us-east-1")
        self._client.create_bucket(Bucket=self._name)
        self.proxy = Proxy(self._server.port) if proxied else None
        if self.proxy:
            self._endpoint = f"127.0.0.1:{self.proxy.port}"

    def _serve(self, environ, start_response):
        if self.refuse_uploads and environ["REQUEST_METHOD"] in ("PUT", "POST"):
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        if status := self.fail_with and self.fail_with(environ):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{status} Staged", [])
            return [b""]
        return self._moto(environ, start_response)

    def __call__(self, path):
        return f"s3://{self._name}/{path}?endpoint_override={self._endpoint}&scheme=http&region=us-east-1"

    def upload(self, folder, path):
        for file in folder.rglob("*"):
            if file.is_file():
                self._client.upload_file(str(file), self._name, f"{path}/{file.relative_to(folder)}")
        return self(path)

    def keys(self, path):
        """Returns the keys of all files below `path`."""
        listing = self._client.list_objects_v2(Bucket=self._name, Prefix=f"{path}/")
        return [entry["Key"] for entry in listing.get("Contents", []) if not entry["Key"].endswith("/")]

    def download(self, path, folder):
        keys = self.keys(path)
        assert keys, f"the bucket has nothing below {path}"
        for key in keys:
            target = folder / key.removeprefix(f"{path}/")
            target.parent.mkdir(parents=True, exist_ok=True)
            self._client.download_file(self._name, key, str(target))
        return folder

    def close(self):
        if self.proxy:
            self.proxy.switch("refuse")
        self._server.shutdown()
