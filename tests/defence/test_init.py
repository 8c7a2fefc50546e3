import pytest
from support.data import digits, write_parquet

from sluice.errors import InputError
from sluice.settings import Settings
from sluice.stages.init import initialize
from sluice.store.dataset import Dataset
from sluice.store.tables import read_table


@pytest.fixture
def init(tmp_path):
    store = str(tmp_path / "store")
    settings = Settings(
        store=store, backbone="resnet18.tv_in1k", image_size=64, denoiser_steps=5, precision="half"
    )

    def initialized(trusted, holdout=None):
        holdout = holdout and write_parquet(tmp_path / "holdout.parquet", *holdout)
        manifest = initialize(
            settings, write_parquet(tmp_path / "trusted.parquet", *trusted), holdout=holdout
        )
        return manifest, read_table(Dataset.open(store, "default").store, manifest.guard.review).to_pandas()

    return initialized


def test_flaws_in_the_trusted_images_are_reported(init):
    pixels, labels = digits(0, 300)
    for row in range(6):
        labels[row] = str((int(labels[row]) + 3) % 10)
    manifest, review = init(([*pixels, pixels[10], b"junk"], [*labels, labels[10], "1"]), digits(295, 350))
    assert (manifest.images, manifest.guard.holdout[0].count) == (300, 50)
    found = review.groupby("finding").source.apply(set)
    assert len(found["doubtful-label"] & {f"{row}.png" for row in range(6)}) >= 5
    assert (found["duplicate"], found["unreadable"]) == ({"300.png"}, {"301.png"})
    assert len(found["holdout-overlap"]) == 5
    assert any("takes 2,500" in note for note in manifest.guard.notes)


def test_the_smallest_trusted_set_works_and_sets_a_holdout_aside(init):
    pixels, _ = digits(0, 6)
    manifest, _ = init((pixels, list("aaabbb")))
    assert (manifest.images, manifest.guard.holdout[0].count) == (4, 2)
    assert any("under 20 trusted images: 'a', 'b'" in note for note in manifest.guard.notes)


@pytest.mark.parametrize(
    ("labels", "holdout", "message"),
    [
        ("aaaaaa", None, "at least two classes"),
        ("aaaaab", None, "Too few: 'b'"),
        ("aaabbb", "ac", "The holdout has the label 'c'"),
        ("aabbcc", None, "No image is left for the holdout"),
    ],
)
def test_a_set_that_cannot_be_used_is_refused_with_the_cause(init, labels, holdout, message):
    with pytest.raises(InputError, match=message):
        init((digits(0, 6)[0], list(labels)), holdout and (digits(6, 8)[0], list(holdout)))
