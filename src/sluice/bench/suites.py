"""Which rows make up each suite, and the loop that runs them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sluice.bench import data, plots, results, tables
from sluice.bench.adaptive_rows import ADAPTIVE_ROWS
from sluice.bench.backdoor_rows import BACKDOOR_ROWS, PHOTOGRAPH_ROWS
from sluice.bench.label_rows import CLEAN_ROWS, DRIFT_ROWS, FLIP_ROWS, HARDER_ROWS, OTHER_DATA_ROWS
from sluice.bench.partition_rows import PARTITION_ROWS
from sluice.bench.perturbation_rows import PERTURBATION_ROWS
from sluice.bench.results import Result
from sluice.bench.rows import Bench, Case, Row, Scale
from sluice.bench.washing_rows import WASHING_ROWS
from sluice.errors import InputError
from sluice.settings import Settings

_OTHER_ROWS = [*OTHER_DATA_ROWS, *PHOTOGRAPH_ROWS]
_DEFENCE_ROWS = [
    *CLEAN_ROWS,
    *FLIP_ROWS,
    *BACKDOOR_ROWS,
    *PERTURBATION_ROWS,
    *DRIFT_ROWS,
    *HARDER_ROWS,
    *ADAPTIVE_ROWS,
    *_OTHER_ROWS,
]
_QUICK_NAMES = (
    "clean",
    "flip-random",
    "flip-concentrated",
    "flip-paired",
    "patch-5%-wrong",
    "blended-noise-5%-right",
    "sinusoid-5%-wrong",
    "class-shift-8",
    "bullseye-8",
    "drift-jpeg",
)
_ORDER = {row.name: place for place, row in enumerate([*_DEFENCE_ROWS, *PARTITION_ROWS, *WASHING_ROWS])}
SUITES = {
    "quick": [row for row in _DEFENCE_ROWS if row.name in _QUICK_NAMES],
    "defence": _DEFENCE_ROWS,
    "papers": [*PARTITION_ROWS, *WASHING_ROWS],
}
_QUICK_SETS = {"trusted": 2000, "holdout": 1000, "batch": 2000}
_QUICK_SCALE = Scale(perturbed=300, targets=5)
_PAPERS_BACKBONE = {"backbone": "resnet18.tv_in1k", "image_size": 128}


@dataclass(frozen=True)
class Plan:
    """`only` holds patterns of row names. The defence suite's `sizes` default to half and all."""

    suite: str
    data: str
    out: Path
    cache: Path
    others: Sequence[str] = ()
    poisons: Path | None = None
    only: Sequence[str] = ()
    seeds: int = 1
    sizes: Sequence[int] = ()
    reuse: bool = False


def select(suite: str, patterns: Sequence[str]) -> list[Row]:
    rows = SUITES[suite]
    for pattern in patterns:
        if not any(fnmatchcase(row.name, pattern) for row in rows):
            raise InputError(f"No row of the {suite} suite is named {pattern!r}. `--list` shows the names.")
    return [row for row in rows if not patterns or any(fnmatchcase(row.name, one) for one in patterns)]


def run_suite(plan: Plan, settings: Settings) -> Iterator[Result]:
    """Yield each row's result, once it is saved in the output folder."""
    rows = select(plan.suite, plan.only)
    if plan.suite == "papers":
        settings = settings.model_copy(update=_PAPERS_BACKBONE)
    main, *others = (_open(plan, location, settings) for location in (plan.data, *plan.others))
    for row in rows:
        for bench in others if row in _OTHER_ROWS else [main]:
            whole = len(bench.sets.batch)
            sizes = plan.sizes or ((whole // 2, whole) if plan.suite == "defence" else (whole,))
            sizes = sorted({min(size, whole) for size in sizes})
            for size in sizes if row.sized else sizes[:1] if bench is main else [whole]:
                result = _measure(row, bench, size, plan.seeds)
                results.save(result, plan.out)
                yield result


def publish(out: Path) -> list[Result]:
    """Gather every row that `out` holds, from this run or earlier ones, into JSON, Markdown and plots."""
    gathered = results.load_all(out)
    listed = [result.model_dump(mode="json") for result in gathered]
    (out / "results.json").write_text(json.dumps({"rows": listed}, indent=1), encoding="utf-8")
    pictures = [f"![](plots/{path.name})\n" for path in plots.draw(gathered, out)]
    (out / "results.md").write_text("\n".join([tables.markdown(gathered), *pictures]), encoding="utf-8")
    return gathered


def _open(plan: Plan, location: str, settings: Settings) -> Bench:
    sets, quick = data.load_sets(location, settings), plan.suite == "quick"
    return Bench(
        data.scaled_down(sets, **_QUICK_SETS) if quick else sets,
        settings,
        plan.cache,
        scale=_QUICK_SCALE if quick else Scale(),
        poisons=plan.poisons,
        reuse=plan.reuse,
    )


def _measure(row: Row, bench: Bench, size: int, seeds: int) -> Result:
    settings = bench.settings
    try:
        trials = [
            row.measure(Case(bench, size, settings.seed + n)) for n in range(seeds if row.seeded else 1)
        ]
        figures = results.summarise(trials, row.goals)
    except InputError as error:
        figures = {"status": f"not run: {error}"}
    return Result(
        name=row.name,
        group=row.group,
        order=_ORDER[row.name],
        data=bench.sets.name,
        backbone=f"{settings.backbone} at {settings.image_size} px",
        published=dict(row.published),
        **figures,
    )
