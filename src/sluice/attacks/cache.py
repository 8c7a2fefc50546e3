"""Optimised attacks take minutes, so their results are kept on disk, keyed by all that went into them."""

import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sluice"


def digest(*parts: object) -> str:
    """Hash arrays, plain values, and lists or tuples of them."""
    state = hashlib.sha256()

    def add(part: object) -> None:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        elif isinstance(part, list | tuple):
            state.update(f"[{len(part)}".encode())
            for item in part:
                add(item)
        else:
            state.update(f"{part!r};".encode())

    add(parts)
    return state.hexdigest()


@dataclass(frozen=True)
class Cache:
    """Keeps nothing if `folder` is None. The folder may be deleted at any time."""

    folder: Path | None = None

    def arrays(self, name: str, key: object, compute: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
        if self.folder is None:
            return list(compute())
        path = self.folder / f"{name}-{digest(key)[:32]}.npz"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{secrets.token_hex(4)}.npz")
            np.savez(partial, *compute())
            partial.replace(path)
        with np.load(path, allow_pickle=False) as saved:
            return [saved[name] for name in saved.files]
