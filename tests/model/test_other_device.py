"""The code for a GPU, on a simulated device. The tests that need CUDA itself skip without it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.data import digits, write_parquet
from torch.utils import backend_registration

import sluice
from sluice.attacks.drill import Drill
from sluice.attacks.flips import flip_random

SUPPORT = Path(__file__).parents[1] / "support"

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot define a device in Python",
)


def python(*arguments, **settings):
    variables = {f"SLUICE_{name.upper()}": str(value) for name, value in settings.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, cwd=SUPPORT, capture_output=True, text=True)


def on_the_device(*arguments, **settings):
    """Return what the command printed, and the operations that ran on the device."""
    done = python("other_device.py", "--traceback", *arguments, "--json", **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), set(done.stderr.rpartition("On the device:")[2].split())


def large_digits(start, stop):
    """Large enough for the views and the washing that only large images get."""
    pixels, labels = digits(start, stop)
    return [np.array(Image.fromarray(image).resize((104, 80))) for image in pixels], labels


@pytest.mark.parametrize("mistake", ["there + torch.ones(3)", "there.numpy()"])
def test_the_simulated_device_refuses_what_a_gpu_refuses(mistake):
    script = f"from other_device import *; there = torch.ones(3).to(DEVICE); print('placed'); {mistake}"
    done = python("-c", script)
    assert (done.stdout, done.returncode) == ("placed\n", 1)


def test_a_store_made_on_another_device_gives_the_same_verdicts_there_and_on_the_cpu(tmp_path):
    store, trusted = tmp_path / "store", write_parquet(tmp_path / "t.parquet", *large_digits(0, 400))
    model = {"backbone": "resnet18.tv_in1k", "image_size": 64, "precision": "fp32"}
    _, used = on_the_device("init", trusted, store=store, denoiser_steps=30, unfreeze=1, epochs=1, **model)
    assert "convolution_backward" in used

    pixels, labels = large_digits(900, 1100)
    drill = flip_random(Drill.clean(pixels, list(map(int, labels))), 0.2)
    batch = write_parquet(tmp_path / "b.parquet", drill.pixels, list(map(str, drill.labels)))
    result, used = on_the_device("scan", batch, store=store)
    assert {"native_batch_norm", "pixel_shuffle", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"} <= used

    for folder in ("marks", "errors", "fingerprints", "residuals"):  # The CPU is to measure for itself.
        shutil.rmtree(store / "cache" / folder)
    there = np.array(pq.read_table(result["verdicts"])["action"])
    here = np.array(sluice.scan(batch, store=store, device="cpu").to_arrow()["action"])
    assert (here == there).mean() >= 0.97
    for actions in (here, there):
        assert (actions[drill.poisoned] == "quarantined").mean() > 0.85
        assert (actions[~drill.poisoned] == "quarantined").mean() < 0.05
