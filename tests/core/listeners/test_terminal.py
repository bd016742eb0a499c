from types import SimpleNamespace

from gptlab.support import console


def test_a_note_clears_the_bar_before_it_prints(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    console.stderr.cache_clear()
    try:
        with console.show_progress("Working", 2):
            console.note("[bold]plain\x1b[31m")
    finally:
        console.stderr.cache_clear()
    erase_line = "\x1b[2K"
    assert f"{erase_line}[bold]plain\ufffd[31m\n" in capsys.readouterr().err


def test_windows_gets_quotes_only_where_it_needs_them(monkeypatch):
    monkeypatch.setattr(console, "sys", SimpleNamespace(platform="win32"))
    words = "run-exp", r"C:\runs\日記", "my run", "a&b"
    assert " ".join(map(console.shell_quote, words)) == r'run-exp C:\runs\日記 "my run" "a&b"'
