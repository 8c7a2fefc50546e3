"""A gate against data poisoning for labelled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sluice.api import ScanResult, scan
    from sluice.loading import load

__all__ = ["ScanResult", "load", "scan"]

_HOMES = {"ScanResult": "sluice.api", "load": "sluice.loading", "scan": "sluice.api"}


def __getattr__(name: str) -> Any:
    """Import on first use: these pull in torch, which `sluice status` has no need of."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
