"""What a competent user would write instead of using Sluice. It runs as a script, and imports no Sluice.

screen PATH... --backbone NAME --size N [--tuned]    embed, cross-validate a logistic head, run cleanlab
predict FOLDER --model FOLDER                        classify with an exported model
export FOLDER OUT                                    copy a dataset, a folder per class
load FOLDER                                          one shuffled epoch
"""

import argparse
import io
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH = 64
LOADER_WORKERS = 2
# Below this, decoding is so cheap that worker processes only take cores from the backbone.
WORTH_WORKERS_BYTES = 100_000


def decode(file: Any, draft: int | None = None) -> Image.Image:
    with Image.open(file) as image:
        if draft:
            image.draft("RGB", (draft, draft))  # a JPEG is decoded straight to a fraction of its size
        return image.convert("RGB")


class ParquetImages(Dataset):
    def __init__(self, path: Path, transform: Any, loader: Any) -> None:
        import pyarrow.parquet as pq

        table = pq.read_table(path)
        self.images, labels = table["image"], table["label"].to_pylist()
        index = {name: number for number, name in enumerate(sorted(set(labels)))}
        self.targets, self.transform, self.loader = [index[name] for name in labels], transform, loader

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self.transform(self.loader(io.BytesIO(self.images[row]["bytes"].as_py()))), self.targets[row]


def forward(model: Any, paths: list[Path], size: int, tuned: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the model's output and the label for each image. Tuned: bf16, channels last, JPEG drafts."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    half = tuned and (device.type == "cuda" or torch.cpu._is_avx512_bf16_supported())
    layout = torch.channels_last if tuned else torch.contiguous_format
    place = {"device": device, "dtype": torch.bfloat16 if half else torch.float32, "memory_format": layout}
    model = model.eval().to(**place)
    transform = transforms.Compose(
        [
            transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    loader = partial(decode, draft=size if tuned else None)
    parts = [(ImageFolder if p.is_dir() else ParquetImages)(p, transform, loader=loader) for p in paths]
    images: ConcatDataset = ConcatDataset(parts)
    files = [file for path in paths for file in (path, *path.rglob("*"))]
    large = sum(file.stat().st_size for file in files) > WORTH_WORKERS_BYTES * len(images)
    on_gpu = device.type == "cuda"
    workers = torch.get_num_threads() if large or on_gpu else 0
    batches = DataLoader(images, 8 * BATCH if on_gpu else BATCH, num_workers=workers, pin_memory=on_gpu)
    with torch.inference_mode():
        outputs = [(model(x.to(**place, non_blocking=True)).float(), y) for x, y in batches]
    return torch.cat([x for x, _ in outputs]).cpu(), torch.cat([y for _, y in outputs])


def screen(arguments: argparse.Namespace) -> dict[str, int]:
    import timm
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    options: dict[str, Any] = {"num_classes": 0}
    if getattr(timm.get_pretrained_cfg(arguments.backbone), "fixed_input_size", False):
        options["img_size"] = arguments.size
    if arguments.weights:
        options["pretrained_cfg_overlay"] = {"file": arguments.weights}
    model = timm.create_model(arguments.backbone, pretrained=True, **options)
    features, labels = forward(model, arguments.paths, arguments.size, arguments.tuned)
    features = torch.nn.functional.normalize(features)  # the solver then needs few steps
    head = LogisticRegression(C=10, max_iter=1000)
    probabilities = cross_val_predict(head, features.numpy(), labels.numpy(), cv=5, method="predict_proba")
    return {
        "images": len(labels),
        "flagged": int(find_label_issues(labels.numpy(), probabilities, n_jobs=1).sum()),
    }


def predict(arguments: argparse.Namespace) -> dict[str, int]:
    import timm

    model: Any = timm.create_model(f"local-dir:{arguments.model}", pretrained=True)
    logits, labels = forward(model, arguments.paths, model.pretrained_cfg["input_size"][-1], tuned=True)
    return {"images": len(labels), "correct": int((logits.argmax(dim=1) == labels).sum())}


def read_file(path: str) -> tuple[str, bytes]:
    return Path(path).name, Path(path).read_bytes()


def export(arguments: argparse.Namespace) -> dict[str, int]:
    source, out = arguments.paths
    images = ImageFolder(source, loader=read_file)  # nothing is decoded, as in Sluice's export
    for name in images.classes:
        (out / name).mkdir(parents=True)
    for batch in DataLoader(images, BATCH, collate_fn=list):
        for (name, data), label in batch:
            (out / images.classes[label] / name).write_bytes(data)
    return {"images": len(images)}


def epoch(images: Any) -> dict[str, float]:
    """`images` is an ImageFolder or what `sluice.load` returns: both go through the same loop."""
    images.transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    start = time.perf_counter()
    count = sum(len(y) for _, y in DataLoader(images, BATCH, shuffle=True, num_workers=LOADER_WORKERS))
    return {"images": count, "seconds": time.perf_counter() - start}


def load(arguments: argparse.Namespace) -> dict[str, float]:
    return epoch(ImageFolder(arguments.paths[0]))


def main() -> None:
    commands = {command.__name__: command for command in (screen, predict, export, load)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--backbone")
    parser.add_argument("--weights")
    parser.add_argument("--size", type=int)
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    print(json.dumps(commands[arguments.command](arguments)))


if __name__ == "__main__":
    main()
