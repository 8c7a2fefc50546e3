"""How the files of a batch are labelled: by tables, or by their folders."""

from collections.abc import Iterator, Sequence

from sluice.errors import InputError
from sluice.images.columns import MissingColumn, choose_columns, missing_column
from sluice.images.config import InputConfig
from sluice.images.entries import Entry, Source, examples
from sluice.images.files import Folder, Refused
from sluice.images.folders import Contents, Found, folder_entries, place
from sluice.images.listed import Lookup, path_columns, table_entries
from sluice.images.tables import PARQUET_SUFFIXES, open_table


class Layout:
    """Yields a batch's entries, and fills in its source's `count` and `notes` as they become known."""

    def __init__(
        self, source: Source, root: Folder, config: InputConfig, classes: Sequence[str], labelled: bool
    ) -> None:
        self.source, self.config, self.classes, self.labelled = source, config, classes, labelled
        self.lookup = Lookup(root)
        # For tables without labels: what each file's folder says, by the file's identity.
        self._folder_labels: dict[int, str | None] = {}

    def of_table(self, table: Found) -> Iterator[Entry]:
        """The batch is what this one table lists."""
        yield from self._rows(table, [], alone=True)
        if unlisted := self.lookup.unlisted_beside_listed():
            self._note("Not in the batch, since the table does not list them", unlisted)

    def of_folder(self, contents: Contents) -> Iterator[Entry]:
        """The batch is all that the folder holds."""
        tables: list[Found] = []
        strays = [*contents.others, *contents.archives]
        for table in contents.tables:
            (tables if _may_label(table) else strays).append(table)
        used: list[Found] = []
        lacking: MissingColumn | None = None
        for table in tables:
            try:
                rows = self._rows(table, contents.images, alone=len(tables) == 1)
                for entry in _unless_stray(table, rows) if contents.images else rows:
                    if used[-1:] != [table]:
                        _check_one_table(used, table)
                        used.append(table)
                    yield entry
            except MissingColumn as error:
                if not contents.images and table.name.lower().endswith(PARQUET_SUFFIXES):
                    raise
                lacking = lacking or error
                strays.append(table)
        if used:
            unlisted = [image for image in contents.images if id(image.file) not in self.lookup.listed]
            self._note("No table lists these images", [image.path for image in unlisted])
            for image in unlisted:
                yield Entry(image.path, self._folder_labels.get(id(image.file)), image.file)
        else:
            yield from self._by_folder(contents, lacking)
        self._note("Skipped, as neither images nor label tables", [stray.path for stray in strays])

    def _by_folder(self, contents: Contents, lacking: MissingColumn | None) -> Iterator[Entry]:
        placed = place(contents.images, self.classes, self.source.notes)
        labels = {label for _, label, _ in placed if label is not None}
        # Beside one folder of images, a table that cannot be used is no stray: it was meant to label them.
        if lacking and (not placed or (self.labelled and len(labels) < 2 and not labels & set(self.classes))):
            raise lacking
        if placed and not labels and self.labelled:
            raise InputError(
                f"The images in {self.source.name} have no labels. Put them in a folder per class, "
                "or add a metadata.csv with the columns file_name and label."
            )
        if not placed and contents.archives:
            found = examples([archive.path for archive in contents.archives])
            raise InputError(
                f"{self.source.name} holds archives ({found}) but no images. Send one at a time."
            )
        self.source.count = len(contents.images)
        return folder_entries(placed)

    def _rows(self, found: Found, images: list[Found], *, alone: bool) -> Iterator[Entry]:
        with open_table(found.path, found.file, self.config) as table:
            names = [*table.names, *(name for name in path_columns(found) if name not in table.names)]
            columns = choose_columns(found.path, names, self.config)
            if columns.label is None:
                # Hugging Face's metadata may add columns to images that their folders label.
                placed = place(images, self.classes, []) if found.name.startswith("metadata.") else []
                if len({label for _, label, _ in placed}) > 1:
                    self._folder_labels = {id(image.file): label for run, label, _ in placed for image in run}
                elif self.labelled:
                    raise missing_column(found.path, names, "label")
            if alone:
                self.source.count = table.count
            yield from table_entries(found, table, columns, self.lookup, self._folder_labels)

    def _note(self, what: str, paths: list[str]) -> None:
        if paths:
            self.source.notes.append(f"{what}: {examples(paths)}.")


def _unless_stray(table: Found, entries: Iterator[Entry]) -> Iterator[Entry]:
    """A list of classes, such as `id,label`, has the columns of a label table, but names no image."""
    unmatched = []
    for entry in entries:
        unmatched.append(entry)
        if not isinstance(entry.content, Refused):
            yield from unmatched
            yield from entries
            return
    first = f" (the first is {unmatched[0].source[:200]!r})" if unmatched else ""
    raise MissingColumn(
        f"No row of {table.path} names a file in the batch{first}. Write the paths relative to the table."
    )


def _is_shard(table: Found) -> bool:
    """Tell whether a table is of a kind that comes in several parts."""
    name = table.name.lower()
    return name.endswith(PARQUET_SUFFIXES) or name.startswith("metadata.") or "split" in path_columns(table)


def _may_label(table: Found) -> bool:
    return len(table.folders) < 2 or _is_shard(table)


def _check_one_table(used: list[Found], table: Found) -> None:
    if used and not (_is_shard(used[0]) and _is_shard(table)):
        raise InputError(
            f"Both {used[0].path} and {table.path} list images and labels. "
            "Remove one, or give the one that you mean as the batch."
        )
