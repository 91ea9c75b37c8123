"""Tests what the console prints."""

import io

from raytrain_app.telemetry.console import Console


def test_markup_and_control_characters_in_a_name_are_printed_as_text():
    stream = io.StringIO()
    Console(stream).info("[bold]robot\x1b[2J")
    assert stream.getvalue() == "[bold]robot\\x1b[2J\n"
