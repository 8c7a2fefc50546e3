"""The two Great Expectations stages: after ingest, and as the gate. A failed check blocks the batch."""

import json
from collections.abc import Collection, Sequence
from typing import Literal

from sluice.defence.records import Screening
from sluice.gate import docs, suites
from sluice.gate.validation import validate
from sluice.model.records import Evaluation
from sluice.records import Batch
from sluice.stages.run import Check, Run
from sluice.store.manifest import Manifest
from sluice.store.partitions import read_rows
from sluice.store.segments import read_members
from sluice.store.tables import read_table


def check_ingest(
    run: Run, base: Manifest, batch: Batch, *, waived: Collection[str] = ()
) -> tuple[Check, ...]:
    rows = read_rows(run.dataset.store, batch.partitions)
    return _check(run, base, "ingest", [suites.ingested(batch, rows, base.guard.classes)], waived)


def check_gate(
    run: Run,
    base: Manifest,
    batch: Batch,
    screening: Screening,
    evaluation: Evaluation,
    *,
    waived: Collection[str] = (),
) -> tuple[Check, ...]:
    """Apply the blocking rules. `waived` names those that a person overruled; integrity checks cannot be."""
    store = run.dataset.store
    chosen = [suites.judged(batch, read_table(store, screening.verdicts)), suites.findings(screening)]
    if screening.survivors.count:
        members = read_members(store, screening.survivors)
        chosen += [suites.surviving(screening, members, base.guard.classes), suites.holdout(evaluation)]
    return _check(run, base, "gate", chosen, waived)


def _check(
    run: Run,
    base: Manifest,
    stage: Literal["ingest", "gate"],
    chosen: Sequence[suites.Suite],
    waived: Collection[str] = (),
) -> tuple[Check, ...]:
    validations = validate(chosen, run_id=run.id, started_at=run.started_at)
    # A run that loses a race is checked again, so the version is part of the name.
    key = run.key(f"expectations/{stage}-{base.version}")
    results = {validation.suite.name: validation.result.to_json_dict() for validation in validations}
    run.dataset.store.put(f"{key}.json", json.dumps(results, indent=1).encode())
    run.dataset.store.put(f"{key}.html", docs.render(f"{stage}, run {run.id}", validations).encode())

    checks = []
    for validation in validations:
        for rule in validation.suite.rules:
            passed = validation.holds(rule)
            message = rule.passed if passed else rule.failed
            if not passed and rule.waivable and rule.name in waived:
                passed, message = True, f"Waived: {message}"
            checks.append(
                Check(suite=stage, name=rule.name, passed=passed, message=message, waivable=rule.waivable)
            )
    return tuple(checks)
