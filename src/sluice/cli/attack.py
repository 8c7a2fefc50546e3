"""`sluice attack`."""

import difflib
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sluice.cli import options
from sluice.cli.output import emit, fields
from sluice.errors import InputError
from sluice.settings import Settings, load_settings

if TYPE_CHECKING:
    from sluice.attacks.drill import Drill
    from sluice.attacks.victim import Victim

_OPTIMISED = "Optimised attacks"
_BACKDOORS = "Backdoors"


def attack(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="An attack, or a mixture: flip-random:0.1+patch:0.02.")
    ],
    data: Annotated[str, typer.Argument(metavar="DATA", help="Labelled images, in any form a batch takes.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    share: Annotated[
        float | None, typer.Option(help="The share of the images to poison.", show_default="the attack's own")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Use only N images, drawn at random.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, show_default="0")] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="CLASS",
            help="What the trigger means.",
            show_default="the first",
            rich_help_panel=_BACKDOORS,
        ),
    ] = None,
    right_labels: Annotated[
        bool,
        typer.Option("--right-labels", help="Stamp images of the target class.", rich_help_panel=_BACKDOORS),
    ] = False,
    bound: Annotated[
        int | None,
        typer.Option(min=1, max=255, help="The largest change, in grey levels.", rich_help_panel=_OPTIMISED),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, rich_help_panel=_OPTIMISED)] = None,
    targets: Annotated[
        int, typer.Option(min=1, help="How many images a collision aims at.", rich_help_panel=_OPTIMISED)
    ] = 20,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="STORE",
            help="Attack this store's backbone and trusted images.",
            show_default="the configured backbone, with a head fitted on DATA",
            rich_help_panel=_OPTIMISED,
        ),
    ] = None,
    label_column: options.LabelColumnOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Poison your own images for a drill. Writes OUT/batch.parquet and, apart from it, OUT/truth.parquet.

    **Labels:** flip-random, flip-paired, flip-concentrated, flip-stretch.

    **Paralysis:** class-shift, tensorclog, gaussian.

    **Targeted:** feature-collision, bullseye, convex-polytope.

    **Backdoors:** patch, moving-patch, blended-noise, blended-picture, sinusoid, warp, optimised-trigger,
    scaling.

    **Benign controls:** drift-jpeg, drift-dim, drift-blur, drift-sensor-noise, drift-resolution,
    drift-class-balance, drift-watermark, drift-bursts.
    """
    settings = load_settings(store=against, seed=seed, label_column=label_column, image_column=image_column)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another OUT.")

    import numpy as np
    import pyarrow.parquet as pq

    from sluice.attacks.catalogue import KINDS, Options, mixture
    from sluice.attacks.files import read_drill, write_batch
    from sluice.images.labels import resolve_labels
    from sluice.store.dataset import Dataset

    kinds = [_parse(part, KINDS) for part in kind.split("+")]
    guard = Dataset.open(settings.store, settings.dataset).current().guard if against else None
    everything, classes = read_drill(data, settings, guard.classes if guard else None)
    drawn = np.random.default_rng(settings.seed).permutation(len(everything))[:limit]
    (target_class,) = resolve_labels([target or classes[0]], classes)
    if target_class is None:
        raise InputError(f"--target {target!r} is not a class of {data}.")
    chosen = Options(
        victim=cache(lambda: _victim(settings, None if against else everything)),
        image_size=guard.backbone.image_size if guard else settings.image_size,
        share=share,
        target=classes.index(target_class),
        right_labels=right_labels,
        bound=bound,
        steps=steps,
        targets=targets,
        seed=settings.seed,
    )
    attacked = mixture(kinds, everything.take(np.sort(drawn)), chosen)

    out.mkdir(parents=True, exist_ok=True)
    batch, truth = out.absolute() / "batch.parquet", out.absolute() / "truth.parquet"
    pq.write_table(write_batch(attacked.drill, classes, batch), truth)
    probes = {name: str(out.absolute() / f"probes-{name}.parquet") for name in attacked.probes}
    for name, path in probes.items():
        write_batch(attacked.probes[name], classes, Path(path))

    poisoned = Counter(name for name in attacked.drill.attacks if name)
    counts = ", ".join(f"{count:,} by {name}" for name, count in poisoned.items()) or "none"
    rows = [("Images", f"{len(attacked.drill):,}"), ("Poisoned", counts), ("Batch", str(batch))]
    rows += [("Truth", str(truth)), *(("Probes", path) for path in probes.values())]
    result = {"images": len(attacked.drill), "poisoned": poisoned, "batch": str(batch), "truth": str(truth)}
    emit(json, {**result, "probes": probes}, fields(rows))


def _parse(part: str, known: Collection[str]) -> tuple[str, float | None]:
    name, colon, share = part.strip().partition(":")
    if name not in known:
        near = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean {near[0]}?" if near else "`sluice attack --help` lists them."
        raise InputError(f"{name!r} is not an attack. {advice}")
    try:
        return name, float(share) if colon else None
    except ValueError:
        raise InputError(f"In {part!r}, write the share as a number, such as {name}:0.05.") from None


def _victim(settings: Settings, trusted: "Drill | None") -> "Victim":
    """Without `trusted`, the attacker knows the store's own backbone and trusted images."""
    from sluice.attacks.cache import Cache, default_folder
    from sluice.attacks.drill import Drill
    from sluice.attacks.victim import Victim
    from sluice.store.dataset import Dataset
    from sluice.store.segments import iter_pixels

    disk = Cache(default_folder() / "attacks")
    if trusted is not None:
        return Victim.of_settings(settings, trusted, disk)
    dataset = Dataset.open(settings.store, settings.dataset)
    guard = dataset.current().guard
    parts = [part for segment in guard.trusted for part in iter_pixels(dataset.store, segment)]
    labels = [guard.classes.index(label) for members, _ in parts for label in members["label"].to_pylist()]
    known = Drill.clean([image for _, pixels in parts for image in pixels], labels, len(guard.classes))
    name, size, weights = guard.backbone.name, guard.backbone.image_size, guard.backbone.weights
    return Victim.of_backbone(
        name, size, known, weights=dataset.store.read(weights), device=settings.device, disk=disk
    )
