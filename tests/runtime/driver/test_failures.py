"""The driver's account of lost workers, when a row that ends its process is among the causes."""

import threading
from unittest import mock

import pytest

from raytrain_app.core.crashes import CrashRecord, RowId
from raytrain_app.runfolder.crashes import CrashLedger
from raytrain_app.runtime.driver import failures
from raytrain_app.runtime.driver.failures import FailureLog, Loss
from raytrain_app.utils.storage import Location
from tests.support.commands import wait_until

BATCH = tuple(RowId(0, row) for row in range(8))


@pytest.fixture
def monitor():
    return mock.Mock()


@pytest.fixture
def log(tmp_path, monitor):
    log = FailureLog(monitor, CrashLedger(Location.of(tmp_path)), max_failures=3)
    yield log
    log.close()


def settle(log):
    wait_until(lambda: log.poll() or not log.has_open_inquiries)


def lose(log, crash=None):
    with mock.patch.object(failures, "_read_breadcrumb", return_value=crash):
        log.record(Loss(rank=0, detail="it died", step=9, key=object(), breadcrumb=("node", "file")))
        settle(log)


def death(rows, passes_survived=0):
    return CrashRecord(step=10, stage="training", phase="forward", rows=rows, passes_survived=passes_survived)


def test_earlier_failures_leave_the_search_for_a_row_its_whole_allowance(log):
    guilty = BATCH[:1]
    for crash in (None, None, death(BATCH), death(BATCH), death(guilty), death(guilty, passes_survived=1)):
        lose(log, crash)
        assert not log.is_over_limit
    assert tuple(log.crash_findings(is_in_a_hurry=False).convicted) == guilty


def test_a_batch_that_keeps_dying_with_no_guilty_row_ends_the_run(log):
    for _ in range(3):
        lose(log, death(BATCH))
    assert not log.is_over_limit
    lose(log, death(BATCH))
    assert log.is_over_limit


def test_a_loss_that_is_booked_late_has_the_step_from_which_the_survivors_went_on(log, monitor):
    answered = threading.Event()
    log.record(Loss(rank=1, detail="it died", step=130, key=1, is_consequence=lambda: not answered.wait(30)))
    log.record_regrouping(138)
    log.record_regrouping(150)
    answered.set()
    settle(log)
    monitor.record_worker_failure.remote.assert_called_once_with(1, "it died", 138, True)


def test_a_loss_that_is_booked_early_waits_for_the_step_of_the_survivors(log, monitor, monkeypatch):
    monkeypatch.setattr(failures, "_EXACT_STEP_WAIT_S", 600)
    log.record(Loss(rank=1, detail="it died", step=130, key=1, has_survivors=True))
    settle(log)
    assert log.lets_workers_go_on()
    log.record_regrouping(138)
    monitor.record_worker_failure.remote.assert_called_once_with(1, "it died", 138, True)
