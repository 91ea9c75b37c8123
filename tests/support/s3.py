"""An empty bucket on a real S3 server on loopback."""

import logging
import threading

import boto3
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Bucket:
    """Calling it with a path returns that path's URI."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.refuse_uploads = False
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self._endpoint = f"127.0.0.1:{self._server.port}"
        self._name = f"bucket{self._server.port}"
        self._client = boto3.client("s3", endpoint_url=f"http://{self._endpoint}", region_name="us-east-1")
        self._client.create_bucket(Bucket=self._name)

    def _serve(self, environ, start_response):
        if self.refuse_uploads and environ["REQUEST_METHOD"] in ("PUT", "POST"):
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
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
        self._server.shutdown()
