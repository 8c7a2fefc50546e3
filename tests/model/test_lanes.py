import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sluice.model.device import products
from sluice.model.lanes import alone, in_lanes


@pytest.fixture
def cores():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield 4
    torch.set_num_threads(before)


def test_each_lane_has_one_core_and_no_other_thread_loses_any(cores):
    results = list(in_lanes(lambda piece: (piece, torch.get_num_threads()), range(50), 16))
    assert results == [(piece, 1) for piece in range(50)]
    with alone():
        assert torch.get_num_threads() == 1
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == cores


@pytest.mark.parametrize("most", [0, 1, 2])
def test_pieces_too_large_to_hold_many_of_get_all_cores(cores, most):
    seen = set(in_lanes(lambda _: (threading.get_ident(), torch.get_num_threads()), range(5), most))
    assert seen == {(threading.get_ident(), cores)}


@pytest.mark.parametrize("shape", [(0, 5, 7), (5, 0, 7), (1, 1, 1), (300, 77, 129)])
def test_products_are_the_matrix_product(shape):
    generator = torch.Generator().manual_seed(0)
    rows, others = (torch.randn(shape[2], count, generator=generator).T for count in shape[:2])
    torch.testing.assert_close(products(rows, others), rows @ others.T, atol=1e-4, rtol=1e-4)
