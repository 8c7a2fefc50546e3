import subprocess
import sys

from support.cli import sluice


def test_status_log_and_rollback(versions):
    versions.promote("a")
    store = ("--store", versions.location)
    status = sluice("status", *store, "--json").json
    assert (status["version"], status["images"], status["holdout"], status["batches"]) == (2, 20, 10, 1)

    done = sluice("rollback", *store, "--json", "--reason", "wrong vendor", "--author", "ops").json
    assert (done["version"], done["restores"], done["withdrawn"][0]["name"]) == (3, 1, "a")
    assert sluice("rollback", 1, *store, "--json").json["changed"] is False
    assert sluice("status", *store, "--json").json["withdrawn"][0]["decision"] == "rolled-back"

    log = sluice("log", *store, "--json").json["versions"]
    assert [each["operation"] for each in log] == ["rollback", "promote", "init"]
    assert (log[0]["author"], log[0]["reason"]) == ("ops", "wrong vendor")
    assert len(sluice("log", "-n", 1, *store, "--json").json["versions"]) == 1


def test_names_and_reasons_stay_text(local):
    local.promote("[red]a\x1b[2J")
    store = ("--store", local.location)
    for command in ("status", "log", "rollback"):
        result = sluice(command, *store)
        assert result.exit_code == 0 and "[red]a" in result.stdout and "\x1b" not in result.stdout


def test_a_missing_dataset_is_a_usage_error_that_creates_nothing(local, tmp_path):
    for command in ("status", "log", "verify", "rollback", "gc"):
        result = sluice(command, "--store", tmp_path / "none")
        assert result.exit_code == 2 and "sluice init" in result.stderr
    assert not (tmp_path / "none").exists()
    assert "It has: default" in sluice("status", "--store", local.location, "--dataset", "typo").stderr


def test_status_and_log_import_nothing_heavy(local):
    script = (
        "import sys; from sluice.cli.app import app\n"
        "for name in ('status', 'log'): app([name, '--store', sys.argv[1]], standalone_mode=False)\n"
        "heavy = {'torch', 'prefect', 'great_expectations', 'pyarrow', 'boto3', 'numpy'} & set(sys.modules)\n"
        "assert not heavy, heavy"
    )
    result = subprocess.run([sys.executable, "-c", script, local.location], capture_output=True, text=True)
    assert result.returncode == 0 and "version 1" in result.stdout, result.stderr
