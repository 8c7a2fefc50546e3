"""A torch or Hugging Face dataset as a batch. Neither library is imported: any sequence of pairs will do."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from PIL import Image

from sluice.errors import InputError
from sluice.images import colour
from sluice.images.columns import choose_columns, missing_column
from sluice.images.config import InputConfig
from sluice.images.decode import encode_png, pixels_of
from sluice.images.entries import Entry, Source, cell_text, extra_json
from sluice.images.files import File, Refused


def dataset_source(dataset: Any, config: InputConfig, labelled: bool) -> Source:
    name = type(dataset).__name__
    if not (hasattr(dataset, "__getitem__") or hasattr(dataset, "__iter__")):
        raise InputError(f"A batch is a path, an s3:// URL or a dataset of (image, label), not {name}.")
    return Source(
        name, _entries(dataset, config, labelled), len(dataset) if isinstance(dataset, Sized) else None
    )


def _entries(dataset: Any, config: InputConfig, labelled: bool) -> Iterator[Entry]:
    for index, item in enumerate(_items(dataset)):
        source, column, source_id, extra = f"item {index}", None, None, {}
        if isinstance(item, Refused):
            yield Entry(source, None, item)
            continue
        if isinstance(item, Mapping):
            extra = dict(item)
            columns = choose_columns("The dataset", list(extra), config)
            if columns.label is None and labelled:
                raise missing_column("The dataset", list(extra), "label")
            column, source_id = columns.label, cell_text(extra.get(columns.source))
            image, label = extra.pop(columns.image), extra.pop(column, None)
        elif isinstance(item, tuple | list) and len(item) > 1:
            image, label = item[:2]
        elif labelled:
            raise InputError(f"The dataset's items must be (image, label), not {type(item).__name__}.")
        else:
            image, label = item, None
        yield Entry(
            source, _label(label, _class_names(dataset, column)), _file(image), source_id, extra_json(extra)
        )


def _items(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "__iter__") and (not isinstance(dataset, Sized) or _is_torch_stream(dataset)):
        yield from dataset
        return
    if not isinstance(dataset, Sized):
        raise InputError("The dataset has neither __len__ nor __iter__.")
    for index in range(len(dataset)):
        try:
            yield dataset[index]  # type: ignore[index]
        except OSError as error:  # What Pillow raises for a damaged file.
            yield Refused(f"the dataset could not load the image: {error}")


def _is_torch_stream(dataset: Any) -> bool:
    return any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)


def _class_names(dataset: Any, column: str | None) -> Sequence[str]:
    if column is not None:
        return getattr((getattr(dataset, "features", None) or {}).get(column), "names", ())
    if hasattr(dataset, "classes"):
        return dataset.classes
    # A Subset keeps the dataset that knows the names.
    return _class_names(dataset.dataset, None) if hasattr(dataset, "dataset") else ()


def _label(label: Any, names: Sequence[str]) -> str | None:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, int) and len(names):
        label = names[label] if 0 <= label < len(names) else None
    return cell_text(label)


def _file(image: Any) -> bytes | File:
    """Return the bytes that stand for an item's image: its pixels as a PNG, unless it is a file already."""
    if isinstance(image, Mapping):
        image = image.get("bytes")
    if isinstance(image, bytes):
        return image
    if not isinstance(image, Image.Image):
        image = _from_array(image)
    try:
        return encode_png(pixels_of(colour.to_srgb(colour.flatten(image), image.info.get("icc_profile"))))
    except (OSError, ValueError) as error:
        return Refused(f"the image cannot be decoded: {error}")


def _from_array(image: Any) -> Image.Image:
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[0] <= 4 and (is_tensor or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size or array.dtype.kind not in "fu":
        raise InputError("The dataset's images must be PIL images, files as bytes, or uint8 or float arrays.")
    if array.dtype.kind == "f":
        if not (array.min() >= -0.001 and array.max() <= 1.001):
            raise InputError("The dataset's pixels are not between 0 and 1. Pass it without Normalize.")
        array = (array * 255).round().astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
