import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cli import sluice
from support.data import digits, write_folder, write_parquet

from sluice import demo_data
from sluice.errors import InputError
from sluice.settings import Settings


def test_the_demo_promotes_one_batch_and_blocks_the_other(tmp_path):
    environment = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect")}
    command = [sys.executable, "-m", "sluice", "demo", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    flips, backdoor = json.loads(done.stdout)["batches"]

    assert (flips["outcome"]["decision"], flips["outcome"]["version"]) == ("promoted", 2)
    assert flips["caught"] >= 0.9 * flips["planted"]
    assert flips["accuracy"][1] > flips["accuracy"][0]

    assert (backdoor["outcome"]["decision"], backdoor["outcome"]["version"]) == ("blocked", 2)
    assert "trigger" in [alarm["kind"] for alarm in backdoor["outcome"]["alarms"]]
    assert backdoor["backdoor_success"][0] > backdoor["backdoor_success"][1] + 0.05
    assert Path(backdoor["outcome"]["report"]).is_file()


def test_the_demo_writes_over_nothing(tmp_path):
    (tmp_path / "mine.txt").touch()
    result = sluice("demo", "--out", tmp_path)
    assert result.exit_code == 2 and "not an empty folder" in result.stderr


def test_own_data_is_sampled_and_split_without_overlap(tmp_path):
    pixels, _ = digits(0, 340)
    labels = ["many"] * 250 + ["some"] * 80 + ["rare"] * 9 + [None]
    images, classes = demo_data.sample(
        str(write_parquet(tmp_path / "own.parquet", pixels, labels)), Settings()
    )
    assert classes == ["many", "some"]
    parts = demo_data.split(images, seed=0)
    assert [np.bincount(part.labels).tolist() for part in parts] == [[50, 20], [40, 16], [70, 28], [40, 16]]
    assert sorted(np.concatenate([part.origins for part in parts])) == list(range(280))


def test_too_small_a_set_is_refused(tmp_path):
    with pytest.raises(InputError, match="two classes of at least 40"):
        demo_data.sample(str(write_folder(tmp_path / "own", *digits(0, 30))), Settings())
