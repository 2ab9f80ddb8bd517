import io
import sys

from aotc.cli.progress import show_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def report(monkeypatch, stderr):
    monkeypatch.setattr(sys, "stderr", stderr)
    with show_progress() as progress:
        progress.stage("compiling [/red]")
        progress.warn("mind [/this]")
        progress.advance(1, 2, "[/piece]")
    return stderr.getvalue()


def test_a_log_gets_one_plain_line_a_step(monkeypatch):
    assert report(monkeypatch, io.StringIO()) == "compiling [/red]\nwarning: mind [/this]\n[1/2] [/piece]\n"


def test_a_terminal_gets_a_bar_in_which_markup_stays_text(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    shown = report(monkeypatch, Terminal())
    for text in ("\x1b[", "compiling [/red]", "warning: mind [/this]", "1/2 [/piece]"):
        assert text in shown
