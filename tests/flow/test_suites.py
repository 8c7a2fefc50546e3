"""The suites decide: each blocking rule fails on its own cause, and on missing numbers."""

import json
import math
import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.data import digits, write_parquet

from sluice.defence.records import Alarm
from sluice.settings import Settings
from sluice.stages.evaluate import evaluate
from sluice.stages.expectations import check_gate, check_ingest
from sluice.stages.ingest import ingest
from sluice.stages.run import Run
from sluice.stages.scan import screen
from sluice.store.tables import read_table, write_table

HOSTILE = "<script>alert('planted')</script>"


class Case:
    def __init__(self, store, folder):
        self.run = Run.start(Settings(store=store))
        self.store, self.base, self.folder = self.run.dataset.store, self.run.dataset.current(), folder
        pixels, labels = digits(900, 930)
        self.batch = self.ingest([b"not an image", *pixels[1:]], [*labels[:-1], HOSTILE])
        self.screening = screen(self.run, self.base, self.batch)
        self.evaluation = evaluate(self.run, self.base, self.base.model)

    def ingest(self, images, labels):
        return ingest(
            self.run, str(write_parquet(self.folder / "b.parquet", images, labels)), working_size=512
        )

    def failed_at_ingest(self, batch, **options):
        return {
            check.name for check in check_ingest(self.run, self.base, batch, **options) if not check.passed
        }

    def failed(self, losses=None, waived=(), **changes):
        screening = self.screening.model_copy(update=changes)
        evaluation = self.evaluation.model_copy(update={} if losses is None else {"losses": losses})
        checks = check_gate(self.run, self.base, self.batch, screening, evaluation, waived=waived)
        return {check.name for check in checks if not check.passed}

    def loss(self, **changes):
        return (self.evaluation.losses[0].model_copy(update=changes),)

    def verdicts(self, change):
        table = change(read_table(self.store, self.screening.verdicts))
        return write_table(self.store, self.run.dataset.objects, table)


@pytest.fixture(scope="module")
def case(template_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suites")
    return Case(str(shutil.copytree(template_store, folder / "store")), folder)


def test_a_sound_batch_passes(case):
    assert case.failed_at_ingest(case.batch) == set()
    assert case.failed() == set()


@pytest.mark.parametrize(("broken", "failed"), [(5, set()), (6, {"unreadable"})])
def test_more_than_half_unreadable_blocks(case, broken, failed):
    pixels, labels = digits(900, 910)
    batch = case.ingest([b"x" * (row + 1) for row in range(broken)] + pixels[broken:], labels)
    assert case.failed_at_ingest(batch) == failed
    assert case.failed_at_ingest(batch, waived=["unreadable"]) == set()


def test_a_batch_without_a_known_label_blocks(case):
    assert case.failed_at_ingest(case.ingest(digits(900, 903)[0], ["cat"] * 3)) == {"labels"}


def test_partitions_that_lack_a_row_block(case):
    assert case.failed_at_ingest(case.batch.model_copy(update={"rows": 31}), waived=["counts"]) == {"counts"}


@pytest.mark.parametrize(("share", "failed"), [(0.5, set()), (0.51, {"poisoned"}), (math.nan, {"estimate"})])
def test_more_than_half_poisoned_blocks(case, share, failed):
    assert case.failed(poisoned_share=share) == failed


@pytest.mark.parametrize("kind", ["trigger", "collision", "paralysis", "wrong-labels"])
def test_only_trigger_and_collision_alarms_block(case, kind):
    alarm = Alarm(kind=kind, message="Found.")
    assert case.failed(alarms=(alarm,)) == ({kind} if alarm.blocks else set())


def test_a_shown_loss_blocks_and_noise_does_not(case):
    assert case.failed(case.loss(loss=0.2, shown=True)) == {"loss"}
    assert case.failed(case.loss(loss=0.2, shown=False)) == set()


def test_an_evaluation_without_numbers_blocks(case):
    assert "evaluation" in case.failed(())
    assert case.failed(case.loss(p_value=math.nan)) == {"evaluation"}


def without_actions(table):
    return table.set_column(table.column_names.index("action"), "action", pa.nulls(len(table), pa.string()))


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.slice(0, 0),
        lambda table: table.filter(pc.field("row") != 7),
        lambda table: table.take([0, *range(len(table) - 1)]),
        without_actions,
    ],
    ids=["empty", "one missing", "one twice", "no actions"],
)
def test_verdicts_must_account_for_every_input(case, change):
    assert case.failed(verdicts=case.verdicts(change), waived=["verdicts"]) == {"verdicts"}


def test_a_waiver_covers_only_the_rule_that_it_names(case):
    alarms = (Alarm(kind="trigger", message="Found."),)
    assert case.failed(alarms=alarms, poisoned_share=0.9, waived=["trigger"]) == {"poisoned"}


def test_results_and_data_docs_are_stored_and_hold_no_text_from_the_batch(case):
    case.failed_at_ingest(case.batch)
    case.failed(case.loss(label=HOSTILE, shown=True), alarms=(Alarm(kind="trigger", message=HOSTILE),))
    folder = case.run.key("expectations/")
    files = {
        entry.key.removeprefix(folder): case.store.get(entry.key).decode()
        for entry in case.store.list(folder)
    }
    assert sorted(files) == ["gate-1.html", "gate-1.json", "ingest-1.html", "ingest-1.json"]
    assert not json.loads(files["gate-1.json"])["findings"]["success"]
    assert "trigger_alarms" in files["gate-1.html"]
    for text in files.values():
        assert not any(found in text for found in ("planted", "0.png", 'src="http', 'href="http'))


@pytest.mark.parametrize("suffix", ["4492ad", "71a06a", "1200ad", "574724", "1e9999"])
def test_a_run_whose_id_reads_as_a_date_is_checked_like_any_other(case, suffix):
    run = case.run.model_copy(update={"id": f"20270102-120039-{suffix}"})
    assert all(check.passed for check in check_ingest(run, case.base, case.batch))
    assert run.id in case.store.get(run.key("expectations/ingest-1.html")).decode()
