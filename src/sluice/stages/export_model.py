"""Write a version's model so that it can be used without Sluice."""

from pathlib import Path

from sluice.errors import InputError
from sluice.model.classifier import Classifier
from sluice.model.standalone import timm_files
from sluice.stages.features import open_network
from sluice.stages.run import Run
from sluice.store.manifest import Manifest


def export_model(run: Run, manifest: Manifest, folder: Path) -> None:
    """Write the files for `timm.create_model(f"local-dir:{folder}", pretrained=True)`, overwriting none."""
    backbone, model = manifest.guard.backbone, manifest.model
    classifier = Classifier.from_bytes(run.dataset.store.read(model.weights))
    files = timm_files(backbone.name, open_network(run, backbone), classifier, model.classes)
    if taken := [name for name in files if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists already. Choose another folder for the model.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
    except OSError as error:
        raise InputError(f"Cannot write the model to {folder}: {error.strerror}.") from error
