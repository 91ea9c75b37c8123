"""A sweep writes only to a folder that is empty or holds a sweep that it can read."""

import pytest

from raytrain_app.errors import JobError
from raytrain_app.sweeps.trial_log import TrialLog
from raytrain_app.utils.storage import Location


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("run.json", "{}", "not a sweep's"),
        ("sweep.json", "[", "damaged"),
        ("sweep.json", '{"format_version": 9}', "newer"),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, file_name, content, message):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(JobError, match=message):
        TrialLog(Location.of(tmp_path))
