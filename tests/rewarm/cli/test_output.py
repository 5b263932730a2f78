import sys

import pytest

from rewarm.cli import output

MARKUP = "[bold]x[/bold] [/oops] :smile: https://example.com 'a' 12"


@pytest.fixture
def print_table(capsys, monkeypatch):
    def call(rows, *, is_terminal=False):
        monkeypatch.setenv("COLUMNS", "40")
        monkeypatch.setenv("NO_COLOR", "1")
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
        output.table(("ID", "NOTE"), rows)
        return capsys.readouterr().out.splitlines()

    return call


def test_a_piped_row_is_one_whole_line(print_table):
    note = "word " * 5000 + "end"
    assert print_table([("a", note), ("b", "x\ny")]) == ["ID  NOTE", f"a   {note}", "b   x\\ny"]


def test_an_empty_cell_keeps_its_place_for_awk(print_table):
    assert print_table([("", "x"), (0, "")])[1:] == ["-   x", "0   -"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_markup_and_emoji_codes_stay_text(print_table, is_terminal):
    lines = print_table([("a", MARKUP)], is_terminal=is_terminal)
    assert " ".join(lines[1:]).split() == ["a", *MARKUP.split()]


def test_wide_characters_are_aligned(print_table):
    assert print_table([("磁盘", "x"), ("a", "y")]) == ["ID    NOTE", "磁盘  x", "a     y"]


def test_the_last_column_wraps_on_a_terminal_and_loses_nothing(print_table):
    lines = print_table([("a", "x" * 50)], is_terminal=True)
    assert lines[1:] == ["a   " + "x" * 36, "    " + "x" * 14]
