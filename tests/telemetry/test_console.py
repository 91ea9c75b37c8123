"""Tests what the console prints."""

import io
import re

import pytest

from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.publisher import Message


def test_markup_and_control_characters_in_a_name_are_printed_as_text():
    stream = io.StringIO()
    Console(stream).info("[bold]robot\x1b[2J")
    assert stream.getvalue() == "[bold]robot\\x1b[2J\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_warning_is_one_line_however_narrow_the_terminal(monkeypatch, is_terminal):
    monkeypatch.setenv("COLUMNS", "20")
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    Console(stream).warn("[red]a long name[/red] of a source\n  that goes on\rand\u2028on")
    without_colour = re.sub(r"\x1b\[\d+m", "", stream.getvalue())
    assert without_colour.splitlines() == [
        "warning: [red]a long name[/red] of a source that goes on\\rand\\u2028on",
    ]


def test_a_warning_that_a_new_publisher_repeats_is_shown_once_and_an_incident_each_time():
    stream = io.StringIO()
    console = Console(stream)
    console.warn_once("Idle.")
    messages = [Message("Idle.", is_warning=True, is_shown_once=True), Message("Lost rank 1.", is_warning=True)]
    console.show_messages(messages * 2)
    assert stream.getvalue().splitlines() == ["warning: Idle.", "warning: Lost rank 1.", "warning: Lost rank 1."]
