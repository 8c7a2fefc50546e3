"""What every command has in common: output, progress, errors and exit codes."""

import io

import pytest
from report.fabricated import HOSTILE, fabricate
from rich.console import Console
from support.cli import sluice

from sluice.cli import options, output
from sluice.cli.app import COMMANDS
from sluice.cli.bars import Bars
from sluice.errors import InputError, SluiceError
from sluice.progress import track


@pytest.fixture
def run_as_command(monkeypatch):
    """Run `body(json)` as the command line would run `sluice scan`."""

    def run(body, *flags, before=()):
        def scan(json: options.JsonOption = False):
            body(json)

        monkeypatch.setattr("sluice.cli.scan.scan", scan)
        return sluice(*before, "scan", *flags)

    return run


def raising(error):
    def body(json):
        raise error

    return body


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    result = sluice(command, "--help")
    assert result.exit_code == 0
    assert ("--store" in result.stdout) == (command not in {"demo", "attack", "bench"})


def test_a_misspelt_command_gets_a_suggestion():
    result = sluice("scna")
    assert result.exit_code == 2 and "Did you mean 'scan'" in result.stderr


def test_json_is_alone_on_standard_output(run_as_command):
    def body(json):
        print("a library's chatter")
        with track("Embedding", 1200) as advance:
            advance(1200)
        output.emit(json, {"label": HOSTILE[3]}, "text")

    result = run_as_command(body, "--json")
    assert result.json == {"label": HOSTILE[3]} and "\x1b" not in result.stdout
    assert result.stderr == "a library's chatter\nEmbedding (1,200)\n"


@pytest.mark.parametrize(
    ("error", "code", "lines"),
    [
        (InputError("bad [/x]"), 2, 1),
        (SluiceError("bad [/x]"), 1, 1),
        (OSError("bad [/x]\nmore\nlines"), 1, 2),
    ],
)
def test_errors_are_a_line_or_two(run_as_command, error, code, lines):
    result = run_as_command(raising(error))
    assert (result.exit_code, result.stdout) == (code, "")
    assert "bad [/x]" in result.stderr and len(result.stderr.splitlines()) == lines
    assert "bad [/x]" in run_as_command(raising(error), "--json").json["error"]


def test_the_traceback_can_be_asked_for(run_as_command):
    with pytest.raises(KeyError):
        run_as_command(raising(KeyError("x")), before=["--traceback"])


def test_an_interrupt_exits_quietly(run_as_command):
    result = run_as_command(raising(KeyboardInterrupt()))
    assert result.exit_code == 130 and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "shape",
    [str, lambda text: output.table(["name"], [[text]]), lambda text: output.fields([("name", text)])],
)
def test_text_from_a_batch_is_not_interpreted(run_as_command, shape):
    text = "[red]a[/b] :smile: \x1b]0;title\x07 \x9b2J"
    result = run_as_command(lambda json: output.emit(json, {}, shape(text)))
    assert "[red]a[/b] :smile: \\x1b]0;title" in result.stdout
    assert not {"\x1b", "\x07", "\x9b"} & set(result.stdout)


def test_a_blocked_run_exits_with_3_and_has_the_fixed_keys(run_as_command, tmp_path):
    run, outcome = fabricate(tmp_path / ("long" * 50))

    def body(json):
        output.show_outcome(run.dataset, outcome, json)

    result = run_as_command(body, "--json")
    data = result.json
    assert (result.exit_code, data["decision"], data["version"]) == (3, "blocked", 1)
    assert data["accuracy_before"] > data["accuracy_after"]
    assert data["counts"] == {"kept": 80, "washed": 20, "duplicate": 20, "quarantined": 60, "rejected": 20}
    assert [alarm["kind"] for alarm in data["alarms"]] == ["paralysis", "trigger", "collision"]
    text = run_as_command(body).stdout
    assert text.startswith(f"Blocked. {outcome.reason}")
    assert data["report"] in text and data["verdicts"] in text


def test_bars_nest_and_leave_the_terminal_as_it_was():
    screen = io.StringIO()
    bars = Bars(Console(file=screen, force_terminal=True, force_interactive=True, _environ={"TERM": "xterm"}))
    with bars("outer [/x]", 2) as advance:
        with bars("inner", None):
            advance(1)
        advance(1)
    shown = screen.getvalue()
    assert "outer [/x]" in shown and "inner" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # The cursor is back.
