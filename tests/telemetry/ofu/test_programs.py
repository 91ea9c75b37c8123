"""Tests the parsers of what `nvidia-smi dmon` and `dcgmi dmon` print."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.telemetry.ofu.devices import BackendUnavailable
from raytrain_app.telemetry.ofu.programs import Reading, parse_dcgm, parse_dmon, parse_dmon_table

TRICKY_WORDS = ["#", "gpu", "GPU", "mmaact", "pclk", "-", "nan", "inf", "1e999", "0", "7", "²"]
JUNK_WORDS = st.sampled_from(TRICKY_WORDS) | st.text(max_size=4)
JUNK_LINES = st.lists(JUNK_WORDS, max_size=4).map(" ".join)


def read_capture(robots, name):
    """Returns the lines of a public capture of `nvidia-smi dmon`, which is kept beside the robot datasets."""
    return (robots.parent / "dmon" / f"{name}.txt").read_text().splitlines()


def test_a_real_capture_with_gpm_metrics(robots):
    readings = list(parse_dmon(read_capture(robots, "gpm_8gpu_idle")))
    # GPU 0 has a dash in this capture, so it gives no reading.
    assert readings == [Reading(gpu_number, activity=0, clock_mhz=210) for gpu_number in range(1, 8)]


@pytest.mark.parametrize(
    ("name", "first_clock_mhz"), [("default_r535", 1665), ("legacy_2016", 1683), ("date_time_2024", 1695)]
)
def test_real_captures_without_gpm_metrics(robots, name, first_clock_mhz):
    lines = read_capture(robots, name)
    rows = list(parse_dmon_table(lines))
    nonblank_lines = [line for line in lines if line.strip()]
    # The header takes two lines.
    assert len(rows) == len(nonblank_lines) - 2
    assert rows[0]["gpu"] == 0
    assert rows[0]["pclk"] == first_clock_mhz
    with pytest.raises(BackendUnavailable, match="no mmaact column"):
        list(parse_dmon(lines))


@given(junk=st.lists(JUNK_LINES, max_size=12))
def test_junk_never_hides_or_spoils_what_follows(junk):
    readings = list(parse_dcgm([*junk, "GPU 3  0.25  1410"]))
    assert readings[-1] == Reading(gpu_number=3, activity=25, clock_mhz=1410)
    # Junk can form a table that lacks the needed columns, which is a proper reason to give up.
    with suppress(BackendUnavailable):
        readings = list(parse_dmon([*junk, "# PCLK gpu MMAACT ", "# MHz Idx %", "", " 1500 2 40 "]))
        assert readings[-1] == Reading(gpu_number=2, activity=40, clock_mhz=1500)
