"""`release`, `retract` and `trust`, on real images and a real backbone."""

import json
import shutil
from dataclasses import dataclass

import pytest
from support.cli import sluice
from support.data import digits, write_folder, write_parquet

from sluice.defence.records import Alarm
from sluice.settings import Settings
from sluice.stages import overrule, overrule_release
from sluice.stages.decision import judge
from sluice.stages.evaluate import evaluate
from sluice.stages.expectations import check_gate, check_ingest
from sluice.stages.fine_tune import fine_tune
from sluice.stages.ingest import ingest
from sluice.stages.promote import earlier_outcome, promote, record_block
from sluice.stages.report import publish
from sluice.stages.run import Outcome, Run
from sluice.stages.scan import screen
from sluice.store.dataset import Dataset
from sluice.store.errors import DamagedObject
from sluice.store.rollback import roll_back
from sluice.store.segments import read_members
from sluice.store.tables import read_table, table_bytes
from sluice.store.verify import verify

UNKNOWN, HOLDOUT_COPY = (0, 1, 2), 3
ALARM = Alarm(kind="trigger", message="A pattern goes with one class.")


class Desk:
    """A store, and what a person does with it."""

    def __init__(self, store, folder):
        self.settings = Settings(store=str(store), denoiser_steps=20)
        self.dataset = Dataset.open(str(store), "default")
        self.folder = folder

    def __call__(self, *arguments, code=0):
        result = sluice(*arguments, "--store", self.settings.store, "--json")
        assert result.exit_code == code, result.output
        return result.json

    def file(self, name, pixels, labels):
        return str(write_parquet(self.folder / f"{name}.parquet", pixels, labels))

    def run(self, source, alarm=None):
        """The stages of `sluice run`, without Prefect."""
        run, base = Run.start(self.settings), self.dataset.current()
        batch = ingest(run, source, working_size=base.guard.working_size)
        if earlier := earlier_outcome(run, batch):
            return earlier
        screening = screen(run, base, batch)
        if alarm:
            screening = self.raise_alarm(screening, alarm)
        model = fine_tune(run, base.guard, (*base.segments, screening.survivors), start=base.model)
        evaluation = evaluate(run, base, model)
        checks = (*check_ingest(run, base, batch), *check_gate(run, base, batch, screening, evaluation))
        outcome = judge(run, base, batch, screening, evaluation, checks)
        if outcome.decision == "would-promote":
            version = promote(run, base, batch, screening, model).version
            outcome = outcome.model_copy(update={"decision": "promoted", "version": version})
        publish(run, outcome)
        if outcome.decision == "blocked":
            record_block(run, batch, base)
        return outcome

    def raise_alarm(self, screening, alarm):
        """Add an alarm, as if the first image, which is in quarantine, had raised it."""
        table = read_table(self.dataset.store, screening.verdicts)
        rows = table.to_pylist()
        rows[0]["findings"].append(alarm.kind)
        data = table_bytes(table.from_pylist(rows, table.schema))
        verdicts = self.dataset.store.write_at(screening.verdicts.key, data)
        return screening.model_copy(update={"alarms": (alarm,), "verdicts": verdicts})

    def verdicts(self, outcome):
        return read_table(self.dataset.store, outcome.screening.verdicts).to_pylist()

    def members(self, segments=None):
        tables = [
            read_members(self.dataset.store, each) for each in segments or self.dataset.current().segments
        ]
        return [member for table in tables for member in table.to_pylist()]

    def label_of(self, verdict):
        return [each["label"] for each in self.members() if each["image_id"] == verdict["image_id"]]


@dataclass
class History:
    """Versions 2 and 3 promoted `a` and `b`, which share ten images. `c` is blocked."""

    desk: Desk
    sources: dict[str, str]
    a: Outcome
    b: Outcome
    c: Outcome


def spoilt(start, stop):
    pixels, labels = digits(start, stop)
    for row in UNKNOWN:
        labels[row] = "other"
    (pixels[HOLDOUT_COPY],), (labels[HOLDOUT_COPY],) = digits(600, 601)
    return pixels, labels


@pytest.fixture(scope="module")
def history(template_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    desk = Desk(shutil.copytree(template_store, folder / "store"), folder)
    sources = {
        "a": desk.file("a", *spoilt(900, 940)),
        "b": desk.file("b", *digits(930, 970)),
        "c": desk.file("c", *spoilt(970, 1000)),
    }
    outcomes = desk.run(sources["a"]), desk.run(sources["b"]), desk.run(sources["c"], ALARM)
    assert [each.decision for each in outcomes] == ["promoted", "promoted", "blocked"]
    return History(desk, sources, *outcomes)


@pytest.fixture
def desk(history, tmp_path):
    desk = Desk(shutil.copytree(history.desk.settings.store, tmp_path / "store"), tmp_path)
    yield desk
    assert verify(desk.dataset).problems == ()
    ids = [each["image_id"] for each in desk.members() + desk.members(desk.dataset.current().guard.holdout)]
    assert len(ids) == len(set(ids))


def test_a_selection_is_released_once_with_its_labels(desk, history, tmp_path):
    verdicts, truth, before = desk.verdicts(history.a), digits(900, 902)[1], desk.dataset.current()
    images = [{"row": row, "sha256": verdicts[row]["sha256"], "label": truth[row]} for row in (0, 1)]
    selection = tmp_path / "selection.json"
    selection.write_text(json.dumps({"run": history.a.run_id, "images": images}), "utf-8-sig")

    done = desk("release", selection, "--reason", "checked", "--author", "ops")
    assert (done["decision"], done["version"]) == ("promoted", 4)
    assert [desk.label_of(verdicts[row]) for row in UNKNOWN] == [[truth[0]], [truth[1]], []]
    entry = desk("log")["versions"][0]
    assert (entry["operation"], entry["author"], entry["reason"]) == ("release", "ops", "checked")
    assert entry["images"] == before.images + 2

    assert desk("release", selection)["decision"] == "unchanged"
    other = "0" if truth[0] != "0" else "1"
    refused = desk(
        "release", history.a.run_id, "--sha256", verdicts[0]["sha256"][:8], "--label", other, code=2
    )
    assert "has this image as" in refused["error"]
    assert desk.run(history.sources["a"]).decision == "unchanged"


@pytest.mark.parametrize(
    ("batch", "flags", "message"),
    [
        ("a", ["--row", 0], "'other' is not a class"),
        ("a", ["--row", 0, "--label", "cat"], "'cat' is not a class"),
        ("a", ["--row", HOLDOUT_COPY], "holdout"),
        ("a", ["--row", 40], "no row 40"),
        ("a", ["--sha256", "0" * 16], "No image"),
        ("a", ["--sha256", "abc"], "8 to 64"),
        ("a", ["--label", "1"], "none is given"),
        ("a", [], "neither blocked nor withdrawn"),
        ("c", [], "add --waive trigger"),
        ("c", ["--row", 10, "--row", 11], "not in quarantine"),
    ],
)
def test_a_release_that_cannot_be_made_changes_nothing(history, batch, flags, message):
    assert message in history.desk("release", getattr(history, batch).run_id, *flags, code=2)["error"]
    assert history.desk.dataset.current().version == 3


def test_a_bad_run_or_selection_is_named(history, tmp_path):
    desk, selection = history.desk, tmp_path / "selection.json"
    assert "no finished run" in desk("release", "nothing", code=2)["error"]
    assert "not a run's id" in desk("release", "../up", code=2)["error"]
    assert "Cannot read" in desk("release", selection, code=2)["error"]
    for images, message in (([], "not a selection"), ([{"row": 5, "sha256": "0" * 64}], "another run")):
        selection.write_text(json.dumps({"run": history.a.run_id, "images": images}))
        assert message in desk("release", selection, code=2)["error"]


def test_an_approved_batch_keeps_its_quarantine(desk, history):
    before = desk.dataset.current()
    assert desk("release", history.c.run_id, "--waive", "loss", code=3)["version"] == 3
    assert desk("release", history.c.run_id, "--waive", "trigger")["version"] == 4
    after = desk.dataset.current()
    assert after.waived == ("trigger",)
    assert after.images == before.images + history.c.screening.survivors.count
    assert desk.label_of(desk.verdicts(history.c)[0]) == []
    assert desk.run(history.sources["c"]).decision == "unchanged"


def test_an_alarm_stands_for_the_images_that_raised_it(desk, history):
    truth, verdicts = digits(970, 972)[1], desk.verdicts(history.c)
    first, second = (["release", history.c.run_id, "--row", row, "--label", truth[row]] for row in (0, 1))
    assert "trigger alarm stands" in desk(*first, code=3)["reason"]
    assert desk(*second)["version"] == 4
    assert desk.run(history.sources["c"]).decision == "blocked"
    assert desk(*first, "--waive", "trigger")["version"] == 5
    assert desk("release", history.c.run_id, "--waive", "trigger")["version"] == 6
    assert [desk.label_of(verdicts[row]) for row in (0, 1)] == [[truth[0]], [truth[1]]]


def test_a_batch_blocked_at_ingest_is_screened_when_approved(desk, tmp_path):
    folder = write_folder(tmp_path / "broken", *digits(1000, 1004))
    for number in range(5):
        (next(folder.iterdir()) / f"broken-{number}.png").write_text(f"no image {number}")
    run, base = Run.start(desk.settings), desk.dataset.current()
    batch = ingest(run, str(folder), working_size=base.guard.working_size)
    stopped = {
        "decision": "blocked",
        "reason": "Unreadable.",
        "screening": None,
        "seconds": {},
        "settings": {},
    }
    publish(
        run,
        Outcome(
            run_id=run.id, dataset="default", started_at=run.started_at, version=3, batch=batch, **stopped
        ),
    )
    record_block(run, batch, base)

    done = desk("release", run.id, "--waive", "unreadable")
    assert (done["decision"], done["counts"]["rejected"]) == ("promoted", 5)
    verdicts = desk.verdicts(desk.run(str(folder)))
    rejected = next(each["row"] for each in verdicts if each["action"] == "rejected")
    assert "not a readable image" in desk("release", run.id, "--row", rejected, code=2)["error"]


def test_a_harmful_release_is_blocked_and_a_waived_loss_is_not_held_against_later_batches(desk):
    pixels, labels = digits(1000, 1797)
    ones = [image for image, label in zip(pixels, labels, strict=True) if label == "1"]
    outcome = desk.run(desk.file("ones", ones, ["other"] * len(ones)))
    rows = [each["row"] for each in desk.verdicts(outcome) if each["findings"] == ["unknown-label"]]
    flags = ["release", outcome.run_id, "--label", "7", *(f"--row={row}" for row in rows)]
    assert "shows a loss" in desk(*flags, code=3)["reason"]
    assert desk(*flags, "--waive", "loss")["version"] == desk.dataset.current().best_version == 4


def test_a_retracted_batch_stays_out_until_it_is_released(desk, history):
    verdicts, truth = desk.verdicts(history.a), digits(900, 901)[1][0]
    desk("release", history.a.run_id, "--row", 0, "--label", truth)
    whole = desk.dataset.current()

    done = desk("retract", history.a.run_id, "--reason", "recalled")
    after = desk.dataset.current()
    assert [each.name for each in after.segments[1:]] == [history.b.batch.name]
    assert (done["reason"], after.best_version) == ("recalled", 5)
    assert after.model == fine_tune(Run.start(desk.settings), after.guard, after.segments)
    assert desk("retract", history.a.batch.name)["changed"] is False
    assert "sluice release" in desk.run(history.sources["a"]).reason
    renamed = desk.run(desk.file("renamed", *digits(910, 920)))
    assert all("withdrawn" in each["findings"] for each in desk.verdicts(renamed))

    # The images that `b` sent too left with `a`. One returns through `b`, and is then not taken twice.
    copy = next(each for each in desk.verdicts(history.b) if each["action"] == "duplicate")
    assert history.b.run_id in done["notes"][0] and desk.label_of(copy) == []
    desk("release", history.b.run_id, "--row", copy["row"])
    assert desk("release", done["run_id"])["version"] == 7
    assert desk.dataset.current().images == whole.images and desk.dataset.current().withdrawn == ()
    assert desk.label_of(verdicts[0]) == [truth]
    assert desk.run(history.sources["a"]).decision == "unchanged"


def test_a_batch_that_added_nothing_has_a_quarantine_too(desk):
    roll_back(desk.dataset)
    outcome = desk.run(desk.file("again", *digits(950, 955)))
    assert outcome.decision == "unchanged"
    assert desk("release", outcome.run_id, "--row", 0)["decision"] == "promoted"


def test_retract_takes_a_version_and_refuses_what_names_no_batch(desk, history):
    for name in ("nothing", "1", "9"):
        assert "names no promoted batch" in desk("retract", name, code=2)["error"]
    assert desk("retract", 3)["batch_id"] == history.b.batch.id


@pytest.mark.parametrize("module", [overrule, overrule_release])
def test_a_lost_race_is_tried_again_on_the_new_version(desk, history, monkeypatch, module):
    def train(*arguments, **options):
        monkeypatch.undo()
        roll_back(desk.dataset)
        return fine_tune(*arguments, **options)

    monkeypatch.setattr(module, "fine_tune", train)
    if module is overrule:
        assert desk("retract", 2)["version"] == 5
    else:
        assert desk("release", history.c.run_id, "--waive", "trigger")["version"] == 5
    assert history.b.batch.name not in [each.name for each in desk.dataset.current().segments]


def test_trust_adds_a_class_and_reopens_what_was_blocked_for_it(desk, history, monkeypatch):
    pixels, _ = digits(1100, 1190)
    inverted = [255 - image for image in pixels]
    arrival = desk.file("arrival", inverted[:20], ["inverted"] * 20)
    assert desk.run(arrival).decision == "blocked"
    before = desk.dataset.current()

    def train(*arguments):
        monkeypatch.undo()
        desk("release", history.c.run_id, "--waive", "trigger")
        return fine_tune(*arguments)

    monkeypatch.setattr(overrule, "fine_tune", train)
    promoted_pixels, promoted_labels = digits(950, 960)
    trusted = desk.file("trusted", inverted[20:70], ["inverted"] * 50)
    holdout = desk.file("holdout", inverted[70:] + promoted_pixels, ["inverted"] * 20 + promoted_labels)
    done = desk("trust", trusted, "--holdout", holdout, "--reason", "new product")
    after = desk.dataset.current()
    assert (done["version"], done["reason"], after.best_version) == (5, "new product", 5)
    assert set(after.model.classes) == {*before.guard.classes, "inverted"}
    assert after.segments[-1].name == history.c.batch.name
    assert any("left their batches" in note for note in done["notes"])
    assert desk("trust", trusted, "--holdout", holdout)["changed"] is False
    assert desk.run(arrival).decision == "promoted"

    roll_back(desk.dataset, 3)
    assert (desk.dataset.current().guard, desk.dataset.current().segments) == (before.guard, before.segments)
    assert desk.run(desk.file("later", *digits(1000, 1030))).decision == "promoted"


def test_nothing_trains_on_altered_images_and_running_again_mends_them(desk, history):
    store, key = desk.dataset.store, history.b.batch.partitions[0].images.key
    store.put(key, store.get(history.a.batch.partitions[0].images.key))
    shutil.rmtree(store.url("cache"))
    with pytest.raises(DamagedObject, match=key):
        fine_tune(Run.start(desk.settings), desk.dataset.current().guard, desk.dataset.current().segments[2:])
    assert [problem.key for problem in verify(desk.dataset).problems] == [key]
    assert desk.run(history.sources["b"]).decision == "unchanged"
