"""Tables 2 and 3 of the partition-and-inspection paper reproduce."""

import numpy as np
import pytest

from sluice.bench.partition_rows import published, simulate


@pytest.mark.parametrize(("table", "concentrated"), [(2, True), (3, False)])
def test_each_published_figure_is_within_sampling_error(table, concentrated):
    runs = [simulate(concentrated, seed) for seed in range(12)]
    assert runs[0].keys() == published(table).keys()
    for name, figure in published(table).items():
        ours = np.array([run[name] for run in runs])
        # The paper gives one run, rounded to a tenth.
        assert abs(figure - ours.mean()) <= 3.5 * ours.std(ddof=1) + 0.1, name
