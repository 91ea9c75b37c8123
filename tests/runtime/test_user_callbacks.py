"""Ray Train's callbacks hear of rows and checkpoints in the order of their steps."""

from types import SimpleNamespace

from raytrain_app.config import live
from raytrain_app.runtime.controller.user_callbacks import UserCallbacks


def test_a_checkpoint_between_two_rows_is_passed_between_them(monkeypatch):
    heard = []

    def after_report(run_context, metrics, checkpoint):
        heard.append((metrics[0]["global_step"], checkpoint))

    callbacks = UserCallbacks(["live:listener"], live_objects=b"", search_path=[], monitor=None)
    monkeypatch.setattr(callbacks, "_take_news", lambda: ([{"global_step": 50}, {"global_step": 60}], []))
    with live.registered({"live:listener": SimpleNamespace(after_report=after_report)}):
        callbacks.after_report(None, [{"checkpoint_step": 51}], checkpoint="stored")

    assert heard == [(50, None), (51, "stored"), (60, None)]
