"""`release`: let chosen images out of quarantine, approve a blocked batch, or take a withdrawn one back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from sluice.defence.records import Screening
from sluice.errors import InputError
from sluice.records import Segment
from sluice.settings import Settings
from sluice.stages.decision import judge
from sluice.stages.evaluate import evaluate
from sluice.stages.expectations import check_gate, check_ingest
from sluice.stages.fine_tune import fine_tune
from sluice.stages.overrule_selection import JOINS, Choice, Verdict, admit, chosen_labels, joined
from sluice.stages.promote import earlier_outcome, promotion_entry, read_outcome
from sluice.stages.report import publish
from sluice.stages.run import Outcome, Run
from sluice.stages.scan import screen
from sluice.store import changes
from sluice.store.manifest import LedgerEntry, Manifest, Stamp
from sluice.store.objects import Store
from sluice.store.segments import write_segment
from sluice.store.tables import read_table, table_bytes


def release(
    settings: Settings,
    run_id: str,
    *,
    images: Sequence[Choice] = (),
    waive: Sequence[str] = (),
    reason: str | None = None,
    author: str | None = None,
) -> Outcome:
    """Overrule the decision on the batch of `run_id`, in a run of its own that goes through the gate.

    With `images`, only those join. Without, the batch does, and its quarantine stays.
    """
    run = Run.start(settings)
    run.dataset.current()
    named = read_outcome(run.dataset, run_id)
    request = _Release(run, named, tuple(images), tuple(dict.fromkeys(waive)), reason, author)
    outcome = run.dataset.retrying(request.attempt)
    publish(run, outcome)
    return outcome


@dataclass(frozen=True)
class _Release:
    run: Run
    named: Outcome
    images: tuple[Choice, ...]
    waive: tuple[str, ...]
    reason: str | None
    author: str | None

    def attempt(self, base: Manifest) -> Outcome:
        run, batch, dataset = self.run, self.named.batch, self.run.dataset
        entry, decided = self._standing(base)
        approving, returning = False, tuple[Segment, ...]()
        if entry and not self.images:
            approving = entry.decision == "blocked"
            if not approving:
                returning = changes.segments_of(dataset.version(entry.version - 1), batch.id)

        checks = check_ingest(run, base, batch, waived=self.waive) if approving else ()
        # A batch that was blocked at ingest has no verdicts yet.
        earlier = decided.screening or screen(run, base, batch)
        screening = self._rejudge(base, entry, earlier, approving, returning)
        count = screening.survivors.count
        segments = (*base.segments, screening.survivors)
        model = fine_tune(run, base.guard, segments, start=base.model) if count else base.model
        evaluation = evaluate(run, base, model)
        checks += check_gate(run, base, batch, screening, evaluation, waived=self.waive)
        outcome = judge(run, base, batch, screening, evaluation, checks)
        if outcome.decision == "unchanged":
            return outcome.model_copy(update={"reason": "The release adds no image that the dataset lacks."})
        if outcome.decision == "blocked":
            return outcome

        verb = "approved" if approving else "let back in" if returning else "released in part"
        done = f"{batch.name} was {verb}, which adds {count:,} of its {batch.rows:,} images."
        draft = changes.added(
            base,
            Stamp.now(self.reason or done, run_id=run.id, author=self.author),
            "release",
            screening.survivors,
            model,
            entry=None if self.images else promotion_entry(run, base, batch, screening),
            replaces=returning,
            waived=self.waive,
            accepted_loss=any(loss.shown for loss in evaluation.losses),
        )
        version = dataset.commit(draft).version
        return outcome.model_copy(update={"decision": "promoted", "version": version, "reason": done})

    def _standing(self, base: Manifest) -> tuple[LedgerEntry | None, Outcome]:
        """Return the decision that is overruled, if there is one that this request can overrule."""
        batch = self.named.batch
        entry, decided = self.run.dataset.decision(batch.id, base), earlier_outcome(self.run, batch)
        if entry is None or decided is None:
            # A batch that added no image has no line in the ledger, but it can have a quarantine.
            if self.named.decision != "unchanged":
                raise InputError(
                    f"No decision stands on {batch.name!r}: it was only tried, or the trusted images have "
                    "changed since it was blocked. Give it to `sluice run` first."
                )
            entry, decided = None, self.named
        if self.images:
            return entry, decided
        if entry is None or entry.decision == "promoted":
            raise InputError(
                f"{batch.name!r} is neither blocked nor withdrawn. Choose images from its quarantine with "
                "--row, --sha256 or the selection that its report saves."
            )
        if entry.decision == "blocked" and not self.waive:
            flags = " ".join(f"--waive {check.name}" for check in decided.checks if not check.passed)
            raise InputError(f"{batch.name!r} is blocked. To approve it, add {flags or '--waive NAME'}.")
        return entry, decided

    def _rejudge(
        self,
        base: Manifest,
        entry: LedgerEntry | None,
        earlier: Screening,
        approving: bool,
        returning: Sequence[Segment],
    ) -> Screening:
        """Return the batch's verdicts after the release. Its survivors are the images that it adds."""
        run, batch, store = self.run, self.named.batch, self.run.dataset.store
        table = read_table(store, earlier.verdicts).sort_by("row")
        verdicts = table.to_pylist()
        held = _labels_by_row(store, changes.segments_of(base, batch.id))
        for row, label in held.items():
            verdicts[row] = joined(verdicts[row], label)

        if self.images:
            labels = chosen_labels(verdicts, self.images, base.guard.classes)
        elif approving:
            labels = {each["row"]: each["label"] for each in verdicts if each["action"] in JOINS}
        else:
            labels = _labels_by_row(store, returning)
        labels = {row: label for row, label in labels.items() if held.get(row) != label}
        judged = admit(store, base, verdicts, labels, withdrawn=base.withdrawn if approving else ())
        if self.images:
            _check_chosen(judged, verdicts, passed_gate=entry is not None and entry.decision != "blocked")
        for each in judged:
            verdicts[each["row"]] = each

        joining = [each for each in judged if each["action"] in JOINS]
        data = table_bytes(pa.Table.from_pylist(verdicts, table.schema))
        update = {
            "base_version": base.version,
            "verdicts": store.write_at(run.key(f"verdicts-{base.version}.parquet"), data),
            "counts": dict.fromkeys(earlier.counts, 0) | Counter(each["action"] for each in verdicts),
            "survivors": write_segment(
                run.dataset,
                pa.Table.from_pylist(joining, table.schema),
                earlier.survivors.partitions,
                kind="release" if self.images else "batch",
                name=batch.name,
                batch_id=batch.id,
                run_id=run.id,
            ),
        }
        if not approving:
            # The batch as a whole is not in question, but an alarm stands for the images that raised it.
            found = {finding for each in joining for finding in each["findings"]} if self.images else set()
            alarms = tuple(alarm for alarm in earlier.alarms if alarm.blocks and alarm.kind in found)
            update |= {"alarms": alarms, "poisoned_share": 0.0}
        return earlier.model_copy(update=update)


def _labels_by_row(store: Store, segments: Sequence[Segment]) -> dict[int, str]:
    tables = (read_table(store, segment.members, ["row", "label"]) for segment in segments)
    return {member["row"]: member["label"] for table in tables for member in table.to_pylist()}


def _check_chosen(judged: Sequence[Verdict], before: Sequence[Verdict], *, passed_gate: bool) -> None:
    """Refuse the whole choice, rather than quietly leave out a part of it."""
    for verdict in judged:
        start = f"Row {verdict['row']} ({verdict['source']!r}) cannot be released."
        if verdict["action"] == "quarantined":
            raise InputError(f"{start} {verdict['reasons'][0]}")
        if not passed_gate and verdict["action"] in JOINS and before[verdict["row"]]["action"] in JOINS:
            raise InputError(
                f"{start} It is not in quarantine: its batch is blocked. Approve that with --waive."
            )
