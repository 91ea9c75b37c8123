"""A stand-in for the Hugging Face Hub on loopback, which serves datasets at several commits."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_INFO = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/revision/(.+))?")
_TREE = re.compile(r"/api/datasets/([^/]+/[^/]+)/tree/([^/]+)/?(.*)")
_FILE = re.compile(r"/(datasets|cdn)/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
# The Hub lists a folder a page at a time.
_PAGE_SIZE = 3


class Hub:
    def __init__(self):
        # The keys are a repository and a commit, a branch or a tag. Each value is a commit and its files.
        self.revisions = {}
        # These repositories need this token.
        self.tokens = {}
        # The next requests for files are answered with these statuses.
        self.failures = []
        self.bytes_sent = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, folder, branch="main"):
        """Makes a commit of a folder's files, and returns it."""
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions[repository, branch] = self.revisions[repository, commit] = (commit, files)
        return commit

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    hub: Hub

    def do_GET(self):
        address = urlsplit(self.path)
        if match := _TREE.fullmatch(address.path):
            if found := self._revision(match[1], match[2]):
                self._list(found[1], unquote(match[3]), address)
        elif match := _INFO.fullmatch(address.path):
            if found := self._revision(match[1], match[2] or "main"):
                self._send(200, json.dumps({"id": match[1], "sha": found[0]}).encode())
        elif (match := _FILE.fullmatch(address.path)) and (found := self._revision(match[2], match[3])):
            self._serve(found[1][unquote(match[4])], is_redirected=match[1] == "cdn")
        elif not match:
            self._send(404)

    def _revision(self, repository, revision):
        token = self.hub.tokens.get(repository)
        is_allowed = token is None or self.headers["Authorization"] == f"Bearer {token}"
        if not is_allowed or (repository, "main") not in self.hub.revisions:
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        found = self.hub.revisions.get((repository, unquote(revision)))
        return found or self._send(404, headers={"X-Error-Code": "RevisionNotFound"})

    def _list(self, files, folder, address):
        query = parse_qs(address.query)
        entries = {}
        for path, content in sorted(files.items()):
            parts = path.split("/")
            for depth in range(1, len(parts)):
                entries["/".join(parts[:depth])] = {"type": "directory", "size": 0}
            entries[path] = {"type": "file", "size": len(content)}
        prefix = f"{folder}/" if folder else ""
        is_recursive = query["recursive"][0].lower() == "true"
        listed = [
            {"path": path, "oid": "0" * 40, **entry}
            for path, entry in entries.items()
            if path.startswith(prefix) and (is_recursive or "/" not in path.removeprefix(prefix))
        ]
        start = int(query.get("cursor", [0])[0])
        next_page = f"{self.hub.url}{address.path}?recursive={is_recursive}&cursor={start + _PAGE_SIZE}"
        headers = {"Link": f'<{next_page}>; rel="next"'} if start + _PAGE_SIZE < len(listed) else {}
        self._send(200, json.dumps(listed[start : start + _PAGE_SIZE]).encode(), headers)

    def _serve(self, content, is_redirected):
        if not is_redirected:
            self._send(302, headers={"Location": self.path.replace("/datasets/", "/cdn/", 1)})
        elif self.hub.failures:
            self._send(self.hub.failures.pop(0))
        else:
            first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
            self.hub.bytes_sent += last + 1 - first
            self._send(206, content[first : last + 1])

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
