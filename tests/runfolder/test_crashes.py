"""The ledger's verdicts on sequences of deaths. tests/engine/crashes has it judge processes that really die."""

import pytest

from raytrain_app.core.crashes import CrashRecord, RowId
from raytrain_app.errors import JobError
from raytrain_app.runfolder.crashes import CrashLedger, read_convictions
from raytrain_app.utils.storage import Location


def death(*rows, step=5, survived=0, stage="training"):
    return CrashRecord(step, stage, "forward", tuple(RowId(0, row) for row in rows), passes_survived=survived)


def judge(folder, *deaths):
    ledger = CrashLedger(Location.of(folder))
    for record in deaths:
        ledger.record_progress(record.step - 1)
        ledger.record(record)
    return ledger


@pytest.mark.parametrize(
    "deaths",
    [
        [death(1, 2), death(1, 2), death(2, survived=1)],
        [death(1, 2), death(2, survived=1), death(2, survived=1)],
        [death(2), death(2), death(2), death(2)],
        [death(2), death(2, survived=1)],
        [death(2, step=5), death(2, step=15, survived=1), death(2, step=25, survived=2)],
    ],
    ids=["alone once", "at one point", "no witness", "only two", "far apart"],
)
def test_deaths_that_may_be_chance_convict_no_row(tmp_path, deaths):
    assert not judge(tmp_path, *deaths).findings(screen_first_death=True).convicted


def test_evidence_is_kept_across_drivers_but_not_for_another_job(tmp_path):
    (tmp_path / "run.json").write_text('{"identity": {"seed": 0}}')
    for record in (death(1, 2), death(2, survived=1), death(2, survived=2)):
        judge(tmp_path, record).save()
    assert list(read_convictions(Location.of(tmp_path)).convicted) == [RowId(0, 2)]
    (tmp_path / "run.json").write_text('{"identity": {"seed": 1}}')
    assert not read_convictions(Location.of(tmp_path)).convicted


def test_a_case_that_is_nearly_closed_is_forgiven_only_once(tmp_path):
    ledger = judge(tmp_path, death(1, 2, 3), death(1, 2, 3))
    assert ledger.record(death(2, survived=1))
    assert not ledger.record(death(3, survived=1))


def test_a_model_that_no_row_gets_through_is_hopeless(tmp_path):
    assert judge(tmp_path, *map(death, range(8))).is_hopeless
    assert not judge(tmp_path, *(death(row, survived=1) for row in range(8))).is_hopeless


def test_deaths_in_the_probe_on_ever_other_rows_are_explained(tmp_path):
    ledger = judge(tmp_path, *(death(row, row + 1, stage="probe") for row in (0, 2, 4)))
    assert "start-up probe" in ledger.explain_giving_up()


@pytest.mark.parametrize(("content", "phrase"), [("[", "is damaged"), ('{"format_version": 2}', "newer release")])
def test_a_file_that_cannot_be_read_is_refused(tmp_path, content, phrase):
    (tmp_path / "crashes.json").write_text(content)
    with pytest.raises(JobError, match=phrase):
        CrashLedger(Location.of(tmp_path))
