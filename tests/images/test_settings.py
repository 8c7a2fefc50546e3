import pickle
import re
from pathlib import Path

import pytest

from sluice.errors import InputError
from sluice.settings import Settings, load_settings


@pytest.fixture(autouse=True)
def toml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "sluice.toml"


def test_flags_beat_variables_which_beat_the_file(toml, monkeypatch):
    toml.write_text("seed = 1\nrounds = 1\ndelta = 0.1\n")
    monkeypatch.setenv("SLUICE_SEED", "2")
    monkeypatch.setenv("SLUICE_ROUNDS", "2")
    monkeypatch.setenv("SLUICE_DATASET", "")
    settings = load_settings(seed=3, rounds=None)
    assert (settings.seed, settings.rounds, settings.delta, settings.dataset) == (3, 2, 0.1, "default")
    assert settings.store == str(toml.parent / "sluice-store")
    assert Settings().seed == 0


def test_a_file_as_windows_saves_it(toml):
    toml.write_bytes("\ufeff# réglages\r\nWorking-Size = '256'\r\n\r\ndataset = 2026\r\n".encode())
    assert (load_settings().working_size, load_settings().dataset) == (256, "2026")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"sanitiser = 'spia'", "Unknown setting 'sanitiser' in sluice.toml. Did you mean sanitizer"),
        (b"[sluice]\nseed = 1", "takes no sections"),
        (b"working_size = 64\nworking-size = 32", "twice"),
        (b"delta = 0,2", "line 1"),
        (b"delta = nan", "delta"),
        (b"seed = true", "seed"),
        (b"working_size = 0", r"working_size = 0 \(sluice.toml\)"),
        (b'store = "C:\\temp\\new"', "single quotes"),
        (b'store = "C:\\Users"', "single quotes"),
        ("seed = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"dataset = '../x'", "cannot name a dataset"),
        (b"parts = 3", "--sanitizer"),
    ],
)
def test_a_bad_file_is_named(toml, text, message):
    toml.write_bytes(text)
    with pytest.raises(InputError, match=message):
        load_settings()


def test_a_misspelt_variable_or_option_is_an_error(monkeypatch):
    with pytest.raises(InputError, match="Did you mean seed"):
        load_settings(sead=1)
    monkeypatch.setenv("SLUICE_STOR", "x")
    with pytest.raises(InputError, match=r"SLUICE_STOR.*Did you mean store"):
        load_settings()


def test_no_secret_or_path_is_recorded_or_shown(toml, tmp_path):
    settings = load_settings(weights=tmp_path / "w.safetensors", webhook_url="https://host/secret")
    assert settings.recorded()["weights"] == "w.safetensors"
    assert not re.search(f"secret|{tmp_path}", str(settings.recorded()))
    toml.write_text("notify_token = ['secret']")
    with pytest.raises(InputError, match="notify_token") as caught:
        load_settings()
    assert "secret" not in str(caught.value)


def test_settings_travel():
    settings = load_settings(sanitizer="rpia", parts=5)
    assert (
        Settings.model_validate_json(settings.model_dump_json())
        == pickle.loads(pickle.dumps(settings))
        == settings
    )


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == set(Settings.model_fields)
