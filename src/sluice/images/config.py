"""Settings of ingest: how a batch is laid out, and how large it may be."""

from pydantic import BaseModel, Field

GIB = 2**30
# Pillow refuses more, unless a global setting of the user's process is changed.
PILLOW_MAX_PIXELS = 178_956_970


class InputConfig(BaseModel):
    working_size: int = Field(512, ge=16, le=4096, description="Longest side of a served image, in pixels")
    image_column: str | None = Field(None, description="The column with each image or its path")
    label_column: str | None = Field(None, description="The column with each label")
    source_column: str | None = Field(None, description="The column that says who sent or labelled a row")
    max_pixels: int = Field(175_000_000, ge=1, le=PILLOW_MAX_PIXELS, description="Pixels in one image")
    max_file_bytes: int = Field(GIB // 4, ge=1, le=GIB, description="Bytes in one image or label table")
    max_archive_bytes: int = Field(200 * GIB, ge=1, description="Expanded size of an archive")
    max_archive_ratio: int = Field(200, ge=1, description="How many times its size a file may expand to")
    max_entries: int = Field(2_000_000, ge=1, description="Entries in a folder, an archive or a table")
