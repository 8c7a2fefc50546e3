"""Images put into a store past the gate."""

from sluice.stages.ingest import ingest
from sluice.store.partitions import read_rows
from sluice.store.segments import write_segment
from support.data import write_parquet


def unscreened(run, path, pixels, labels):
    """A segment of images that no detector has seen."""
    batch = ingest(run, write_parquet(path / "batch.parquet", pixels, labels), working_size=512)
    rows = read_rows(run.dataset.store, batch.partitions)
    rows = rows.append_column("original_id", rows["image_id"])
    names = {"name": batch.name, "batch_id": batch.id, "run_id": run.id}
    return write_segment(run.dataset, rows, batch.partitions, kind="batch", **names)
