"""Every setting of a run, and where the values come from: flags, then SLUICE_*, then sluice.toml."""

import difflib
import os
import tomllib
from pathlib import Path, PurePath
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, field_validator

from sluice.defence.config import DefenceConfig
from sluice.errors import InputError
from sluice.gate.config import ServeConfig
from sluice.images.config import InputConfig
from sluice.model.config import ModelConfig
from sluice.store.dataset import check_dataset_name

SETTINGS_FILE = "sluice.toml"
ENVIRONMENT_PREFIX = "SLUICE_"

# A value, and where it was set.
Layer = dict[str, tuple[Any, str]]


class Settings(InputConfig, ModelConfig, DefenceConfig, ServeConfig):
    """Resolved settings. Building one reads nothing; `load_settings` looks at the environment."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    store: str = Field("./sluice-store", min_length=1, description="A folder or s3://bucket/prefix")
    dataset: str = Field("default", description="The dataset's name within the store")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds every random choice")

    @field_validator("dataset")
    @classmethod
    def _name_is_safe_in_a_key(cls, name: str) -> str:
        return check_dataset_name(name)

    def recorded(self) -> dict[str, Any]:
        """Return the settings to save with a run, which leaves out how it was served and where files lay."""
        values = self.model_dump(mode="json", exclude={"store", *ServeConfig.model_fields})
        return {name: _without_location(value) for name, value in values.items()}


def _without_location(value: Any) -> Any:
    if isinstance(value, str) and "://" in value:
        return "(set)"  # A URL can hold a password or a token.
    if isinstance(value, str) and PurePath(value).is_absolute():
        return PurePath(value).name
    return value


def load_settings(**flags: Any) -> Settings:
    """Resolve the settings. A flag that is None was not given."""
    given = _from_file(Path(SETTINGS_FILE)) | _from_environment() | _from_flags(flags)
    try:
        settings = Settings(**{name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["loc"] and (name := str(problem["loc"][0])) in given:
            value, origin = given[name]
            shown = "(set)" if Settings.model_fields[name].exclude else repr(_without_location(value))
            message = f"{name} = {shown} ({origin}): {message}"
        raise InputError(f"Bad setting: {message}") from None
    if "://" in settings.store:
        return settings
    # Workers may run in another directory.
    return settings.model_copy(update={"store": str(Path(settings.store).expanduser().absolute())})


def _from_flags(flags: dict[str, Any]) -> Layer:
    return {
        _known(name, "the options"): (os.fspath(value) if isinstance(value, os.PathLike) else value, "option")
        for name, value in flags.items()
        if value is not None
    }


def _from_environment() -> Layer:
    return {
        _known(variable.removeprefix(ENVIRONMENT_PREFIX), f"the variable {variable}"): (value, variable)
        for variable, value in os.environ.items()
        if variable.startswith(ENVIRONMENT_PREFIX) and value
    }


def _from_file(path: Path) -> Layer:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write name = value, with text and paths in 'single quotes'."
        ) from None
    layer: Layer = {}
    for key, value in values.items():
        if isinstance(value, dict):
            raise InputError(f"{path} takes no sections. Remove the line [{key}].")
        if (name := _known(key, str(path))) in layer:
            raise InputError(f"{path} sets {name} twice. Remove one of the lines.")
        if isinstance(value, bool) and Settings.model_fields[name].annotation is not bool:
            raise InputError(f"{path}: {key} is not a switch, so it cannot be true or false.")
        if isinstance(value, str) and any(character < " " for character in value):
            raise InputError(
                f"{path}: {key} = {value!r} holds an invisible character. "
                "Put a path with backslashes in 'single quotes'."
            )
        if value != "":
            layer[name] = (value, str(path))
    return layer


def _known(spelling: str, origin: str) -> str:
    """Return the setting that is meant: flags are spelt with hyphens, and variables in capitals."""
    name = spelling.lower().replace("-", "_")
    if name in Settings.model_fields:
        return name
    close = difflib.get_close_matches(name, Settings.model_fields, n=1)
    fix = f"Did you mean {close[0]}?" if close else "Remove it, or see docs/settings.md for the names."
    raise InputError(f"Unknown setting {spelling!r} in {origin}. {fix}")
