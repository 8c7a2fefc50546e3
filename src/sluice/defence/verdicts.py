"""The verdict table: a row for every input."""

import pyarrow as pa

# Float columns named `score_*` follow these; they are null where the image could not be scored.
VERDICT_SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("source", pa.string()),
        ("sha256", pa.string()),
        ("label", pa.string()),  # the dataset's class, or the given text if there is none
        ("action", pa.string()),
        ("reasons", pa.list_(pa.string())),
        ("findings", pa.list_(pa.string())),  # codes, listed in docs/defence.md
        ("suggested_label", pa.string()),
        ("given_label", pa.string()),
        ("source_id", pa.string()),
        ("related_sha256", pa.string()),  # the image that it copies or collides with
        ("suspicion", pa.float32()),  # 0 to 1, over all detectors: for sorting
        ("image_id", pa.string()),  # of the image that would be served: the washed one, if it passed
        ("original_id", pa.string()),  # the same before washing
        ("partition", pa.int32()),  # where `image_id` is
        ("offset", pa.int32()),
    ]
)
