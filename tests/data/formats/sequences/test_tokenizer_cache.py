"""Prepared rows are used again only if their tokenizer is the same."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raytrain_app.errors import JobError
from raytrain_app.integrations.hub import tokenizer_revision
from raytrain_app.job.resolver import resolve
from raytrain_app.utils.tokenizer import tokenizer_fingerprint
from tests.support.language import (
    CHAT_TEMPLATE,
    WORDS,
    conversation,
    prepare_rows,
    save_tokenizer,
    stored_rows,
    text_job,
    write_rows,
)

pytestmark = pytest.mark.slow
CHAT = conversation("a", "b c")


def test_a_tokenizer_that_changes_in_place_gives_new_ids(tmp_path):
    job = text_job(write_rows(tmp_path / "t.jsonl", [{"messages": CHAT}]), tokenizer=str(tmp_path / "tokenizer"))
    swapped = [*WORDS[:7], *reversed(WORDS[7:])]
    for change in ({}, {"words": swapped}, {"chat_template": "a " + CHAT_TEMPLATE}):
        reference = save_tokenizer(tmp_path / "tokenizer", **change)
        assert stored_rows(resolve(job))[0]["input_ids"] == reference.apply_chat_template(CHAT)["input_ids"]

    fingerprint = tokenizer_fingerprint(str(tmp_path / "tokenizer"))
    (tmp_path / "tokenizer/model.safetensors").write_text("other weights")
    assert tokenizer_fingerprint(str(tmp_path / "tokenizer")) == fingerprint


def test_a_new_revision_on_the_hub_gives_new_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--name"
    (repository / "refs").mkdir(parents=True)
    job = text_job(write_rows(tmp_path / "t.jsonl", [{"text": "a"}]), tokenizer="owner/name")
    for revision, words in (("1" * 40, WORDS), ("2" * 40, [*WORDS[:3], "a"])):
        save_tokenizer(repository / "snapshots" / revision, words)
        (repository / "snapshots" / revision / "config.json").write_text("{}")
        (repository / "refs/main").write_text(revision)
        assert stored_rows(resolve(job))[0]["input_ids"] == [1, words.index("a"), 2]


@pytest.mark.parametrize(("status", "commit"), [(200, "2" * 40), (503, None)])
def test_the_hub_is_asked_for_its_commit_and_never_again_after_a_failure(tmp_path, monkeypatch, status, commit):
    paths = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            self.send_response(status)
            self.send_header("X-Repo-Commit", "2" * 40)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        revision = tokenizer_revision("owner/name")
        server.shutdown()
    assert revision == commit
    assert paths
    assert len(paths) == len(set(paths))


@pytest.mark.parametrize("files", [{"tokenizer.json": "{}"}, {"config.json": '{"model_type": "gpt2"}'}])
def test_a_broken_or_missing_tokenizer_stops_only_the_rows_that_need_it(tmp_path, files):
    folder = tmp_path / "model"
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(content)
    assert stored_rows(prepare_rows(tmp_path, [{"input_ids": [3, 3]}], tokenizer=str(folder)))[0]["labels"] == [-100, 3]
    with pytest.raises(JobError, match=r"task\.tokenizer"):
        prepare_rows(tmp_path, [{"text": "a"}], tokenizer=str(folder))
