"""A small stand-in for wandb's server, on loopback. It keeps the history and the summary of one run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "0123456789abcdef0123456789abcdef01234567"


class WandbServer:
    def __init__(self):
        # The rows of history by their line number. A client says at which line its rows start, and they replace
        # what was there.
        self._lines = {}
        self._summary = "{}"
        self._run = None
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.answer = self._answer
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def environment(self):
        return {"WANDB_BASE_URL": f"http://127.0.0.1:{self._http.server_port}", "WANDB_API_KEY": API_KEY}

    @property
    def history(self):
        return [json.loads(self._lines[number]) for number in sorted(self._lines)]

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def _answer(self, path, request):
        if path.endswith("/file_stream"):
            self._store(request.get("files", {}))
            return {}
        query = request.get("query", "")
        if "upsertBucket" in query:
            return {"data": {"upsertBucket": {"bucket": self._upsert(request["variables"])}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {"bucket": self._resume_status()}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": []}}}
        return {"data": {"viewer": {"id": "user", "entity": "team", "username": "user"}}}

    def _store(self, files):
        if history := files.get("wandb-history.jsonl"):
            self._lines.update(enumerate(history["content"], start=history["offset"]))
        if summary := files.get("wandb-summary.json"):
            self._summary = summary["content"][-1]

    def _upsert(self, variables):
        if self._run is None:
            project = {"name": variables["project"], "entity": {"name": "team"}}
            self._run = {"id": "run", "name": variables["name"], "project": project}
        return self._run | {"historyLineCount": len(self._lines)}

    def _resume_status(self):
        if self._run is None:
            return None
        return self._run | {
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": self._summary,
            "historyLineCount": len(self._lines),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        request = json.loads(body) if body.startswith(b"{") else {}
        answer = json.dumps(self.server.answer(self.path, request)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass
