from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sluice.store import cache
from sluice.store.cache import cached_arrays
from sluice.store.objects import open_store


@pytest.fixture
def local(tmp_path):
    return open_store(str(tmp_path))


def fetch(store, numbers, space="space"):
    """Check the arrays for `numbers`, and return the numbers that had to be computed."""
    numbers, computed = np.array(list(numbers), int), []

    def compute(positions):
        computed.extend(numbers[positions].tolist())
        return {"square": numbers[positions] ** 2, "pair": np.stack([numbers, -numbers], 1)[positions]}

    arrays = cached_arrays(store, space, [f"id{n}" for n in numbers], compute)
    assert arrays.keys() == {"square", "pair"}
    np.testing.assert_array_equal(arrays["square"], numbers**2)
    np.testing.assert_array_equal(arrays["pair"][:, 1], -numbers)
    return computed


def test_each_id_is_computed_once_in_a_space(location):
    store = open_store(location)
    assert fetch(store, []) == []
    assert fetch(store, [3, 1, 3, 2]) == [3, 1, 2]
    assert fetch(store, [2, 9, 3]) == [9]
    assert fetch(store, range(2500)) == [n for n in range(2500) if n not in (1, 2, 3, 9)]
    assert fetch(store, range(2499, 0, -7)) == []
    assert fetch(store, [1], space="space2") == [1]


def test_a_lookup_among_hundreds_of_shards_reads_few_objects(local, monkeypatch):
    for start in range(0, 400, 2):
        fetch(local, [start, start + 1])
    reads, get = [], local.get
    monkeypatch.setattr(cache, "_indexes", {})
    monkeypatch.setattr(local, "get", lambda key: reads.append(key) or get(key))
    assert fetch(local, [7, 398]) == []
    assert len(reads) <= 26
    assert fetch(local, range(400)) == []


@pytest.mark.parametrize("part", ["shards", "index"])
@pytest.mark.parametrize("harm", ["delete", "damage"])
def test_what_is_lost_or_damaged_is_computed_again_once(local, monkeypatch, part, harm):
    fetch(local, range(5))
    (key,) = (entry.key for entry in local.list(f"cache/space/{part}/"))
    if harm == "delete":
        local.delete(key)
    else:
        local.put(key, local.get(key)[:-1] + b"\x55")
        monkeypatch.setattr(cache, "_indexes", {})
    assert fetch(local, range(6)) == list(range(6))
    assert fetch(local, range(6)) == []


def test_writers_at_once_lose_nothing(local):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: fetch(local, range(start, start + 4)), range(0, 200, 2)))
    assert fetch(local, range(202)) == []


def test_a_wrong_number_of_rows_is_not_stored(local):
    with pytest.raises(ValueError, match="one row"):
        cached_arrays(local, "space", ["a", "b"], lambda positions: {"x": np.zeros(1)})
    assert not list(local.list("cache/"))
