"""Targets, spreads and tables say no more than was measured."""

import numpy as np
import pytest
from support.data import digits, write_folder, write_parquet

from sluice.attacks.drill import Drill
from sluice.bench import data, results, tables
from sluice.bench.results import Result, Trial, at_least, at_most
from sluice.bench.rows import removal
from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.decode import image_id

GOALS = (at_least("RPR", 97), at_most("RBR", 1.5))


def result_of(*trials, name="flips", data="digits"):
    return Result(name=name, group="G", order=0, data=data, backbone="b", **results.summarise(trials, GOALS))


def test_removal_rates():
    drill = Drill.clean([np.zeros((1, 1, 3), np.uint8)] * 10, [0] * 10).plant("flip", range(4))
    removed = np.isin(np.arange(10), [0, 1, 2, 7, 8, 9])
    assert removal(drill, removed) == {"RPR": 75, "ASR": 25, "RBR": 50, "errors": 4}


@pytest.mark.parametrize(
    ("metrics", "effective", "status"),
    [
        ({"RPR": 97, "RBR": 1.5}, True, "met"),
        ({"RPR": 96.9, "RBR": 0}, True, "MISSED"),
        ({"RPR": 100, "RBR": 0}, False, "ineffective attack (met)"),
        ({"RPR": 100}, None, "measured"),
    ],
)
def test_status(metrics, effective, status):
    assert result_of(Trial(10, metrics, effective=effective)).status == status


def test_the_table_shows_the_spread_and_keeps_names_as_text():
    trials = [Trial(10, {"RPR": rate, "RBR": 0}) for rate in (94, 96, 98)]
    text = tables.markdown([result_of(*trials, data="<b>|x")])
    assert "RPR 96 ± 2 (≥ 97, MISSED)" in text and r"\<b>\|x" in text


def test_a_row_replaces_only_its_own_earlier_run(tmp_path):
    for name, images, rate in [("a", 10, 1), ("a", 20, 2), ("b", 10, 3), ("a", 10, 4)]:
        results.save(result_of(Trial(images, {"RPR": rate}), name=name), tmp_path)
    assert sorted(result.metrics["RPR"].mean for result in results.load_all(tmp_path)) == [2, 3, 4]


def test_one_set_is_split_into_three_that_share_no_image(tmp_path):
    sets = data.load_sets(str(write_folder(tmp_path / "all", *digits(0, 300))), InputConfig())
    parts = (sets.trusted, sets.holdout, sets.batch)
    assert len({image_id(image) for part in parts for image in part.pixels}) == sum(map(len, parts)) == 300
    assert all(len(set(part.labels)) == 10 for part in parts)
    assert np.count_nonzero(np.diff(sets.batch.labels)) > 100


def test_too_little_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="at least 10 images"):
        data.load_sets(str(write_parquet(tmp_path / "few.parquet", *digits(0, 30))), InputConfig())


@pytest.mark.parametrize(("ordered", "classes"), [(False, 55), (True, 100)])
def test_pairs_make_many_classes_and_use_no_image_twice(ordered, classes):
    pixels, labels = digits(0, 600)
    drill = Drill.clean(pixels, list(map(int, labels)))
    made = data.paired(data.Sets("digits", tuple("0123456789"), drill, drill, drill), ordered=ordered)
    halves = [image_id(half) for image in made.batch.pixels for half in np.hsplit(image, 2)]
    assert len(set(made.batch.labels)) == len(made.classes) == classes
    assert len(set(halves)) == len(halves)
    truth = dict(zip(map(image_id, pixels), labels, strict=True))
    assert "+".join(truth[half] for half in halves[:2]) == made.classes[made.batch.labels[0]]
