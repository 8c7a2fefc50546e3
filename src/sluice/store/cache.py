"""Per-image arrays, computed once and kept in the store.

A space holds immutable shards of arrays, and small indexes that say which shard has which image. Both are
named by their hash, so writers never conflict, and whatever is missing or damaged is just computed again.
"""

import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import numpy as np
import safetensors.numpy

from sluice.store.errors import MissingObject
from sluice.store.objects import Store

Arrays = dict[str, np.ndarray]

_SUFFIX = ".safetensors"
_IDS = "__ids__"
_SHARD_ROWS = 1024
# Past this many indexes they are merged, so that a lookup costs a few reads however many shards there are.
_MAX_INDEXES = 24

# The indexes that this process last saw, by the URL of their space and then by key.
_indexes: dict[str, dict[str, Arrays]] = {}
_lock = threading.Lock()


def cached_arrays(
    store: Store, space: str, ids: Sequence[str], compute: Callable[[list[int]], Arrays]
) -> Arrays:
    """Return arrays with a row for each of `ids`. `compute` makes the rows at the positions that it is given.

    `space` must name everything that shapes the arrays. An id that repeats is computed once.
    """
    if len(ids) == 0:
        return compute([])
    folder = f"cache/{space}"
    digests = [hashlib.sha256(name.encode()).digest() for name in ids]
    missing: dict[bytes, list[int]] = {}
    for position, digest in enumerate(digests):
        missing.setdefault(digest, []).append(position)
    result: Arrays = {}

    def take(shard: Arrays) -> None:
        held = shard[_IDS].view("V32").ravel().tolist()
        pairs = [(row, position) for row, digest in enumerate(held) for position in missing.pop(digest, ())]
        rows, positions = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        for name, array in shard.items():
            if name != _IDS:
                if name not in result:
                    result[name] = np.empty((len(ids), *array.shape[1:]), array.dtype)
                result[name][positions] = array[rows]

    for key in _shards_with(store, folder, _prefixes(_digest_rows(digests))):
        if missing and (shard := _read(store, key)) is not None:
            take(shard)
    if missing:
        computed = compute([positions[0] for positions in missing.values()])
        if any(len(array) != len(missing) for array in computed.values()):
            raise ValueError("compute must return one row for each position")
        computed = {**computed, _IDS: _digest_rows(list(missing))}
        _add(store, folder, computed)
        take(computed)
    return result


def _digest_rows(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 32)


def _prefixes(digests: np.ndarray) -> np.ndarray:
    """An index keeps 8 bytes of each id. Shards keep all 32, so a false match only costs a read."""
    return np.ascontiguousarray(digests[:, :8]).view("<i8").ravel()


def _read(store: Store, key: str) -> Arrays | None:
    try:
        data = store.get(key)
    except MissingObject:
        return None
    if hashlib.sha256(data).hexdigest() != PurePosixPath(key).stem:
        store.delete(key)  # or the sound copy, which has the same name, could not be written
        return None
    return safetensors.numpy.load(data)


def _write(store: Store, folder: str, arrays: Arrays) -> str:
    """Return the hash that names the object."""
    data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    return store.write(folder, data, _SUFFIX).sha256


def _current_indexes(store: Store, folder: str) -> dict[str, Arrays]:
    url = store.url(folder)
    with _lock:
        seen = _indexes.get(url, {})
        # An index that vanishes after it was listed has been merged into one that a second listing shows.
        for _ in range(2):
            keys = [entry.key for entry in store.list(f"{folder}/index/") if entry.key.endswith(_SUFFIX)]
            seen = {key: index for key in keys if (index := seen.get(key) or _read(store, key))}
            if len(seen) == len(keys):
                break
        _indexes[url] = seen
        return seen


def _shards_with(store: Store, folder: str, prefixes: np.ndarray) -> list[str]:
    """Return the keys of the shards that claim any of `prefixes`."""
    names: set[str] = set()
    for index in _current_indexes(store, folder).values():
        first, last = (index["prefixes"].searchsorted(prefixes, side) for side in ("left", "right"))
        found = last > first
        numbers = {
            n for a, b in zip(first[found], last[found], strict=True) for n in index["shard"][a:b].tolist()
        }
        names.update(index["names"][number].tobytes().hex() for number in numbers)
    return [f"{folder}/shards/{name}{_SUFFIX}" for name in sorted(names)]


def _write_index(store: Store, folder: str, shards: dict[str, np.ndarray]) -> str:
    """Index the prefixes of each shard, given by its hash."""
    prefixes = np.concatenate(list(shards.values()))
    numbers = np.repeat(np.arange(len(shards), dtype=np.int32), [len(held) for held in shards.values()])
    order = prefixes.argsort(kind="stable")
    names = _digest_rows([bytes.fromhex(name) for name in shards])
    return _write(
        store, f"{folder}/index", {"prefixes": prefixes[order], "shard": numbers[order], "names": names}
    )


def _add(store: Store, folder: str, arrays: Arrays) -> None:
    shards = {}
    for start in range(0, len(arrays[_IDS]), _SHARD_ROWS):
        shard = {name: array[start : start + _SHARD_ROWS] for name, array in arrays.items()}
        shards[_write(store, f"{folder}/shards", shard)] = _prefixes(shard[_IDS])
    indexes = _current_indexes(store, folder)
    merged = indexes if len(indexes) >= _MAX_INDEXES else {}
    if merged:
        alive = {PurePosixPath(entry.key).stem for entry in store.list(f"{folder}/shards/")}
        for index in merged.values():
            order = index["shard"].argsort(kind="stable")
            groups = np.split(index["prefixes"][order], np.bincount(index["shard"]).cumsum()[:-1])
            names = [name.tobytes().hex() for name in index["names"]]
            shards |= {name: held for name, held in zip(names, groups, strict=True) if name in alive}
    written = _write_index(store, folder, shards)
    for key in merged:
        if PurePosixPath(key).stem != written:
            store.delete(key)
