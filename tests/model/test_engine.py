import copy

import numpy as np
import pytest
import torch

from sluice.errors import InputError, SluiceError
from sluice.model.device import autocast_dtype, choose_device, in_batches
from sluice.model.engine import TorchEngine

CPU = torch.device("cpu")


def test_features_do_not_depend_on_the_other_images_of_a_call(resnet, resnet_ref, sample):
    engine = TorchEngine(resnet_ref, lambda: resnet, CPU, autocast_dtype(CPU))
    images = [*sample[0][:18], np.zeros((90, 20, 3), np.uint8)]
    together = engine.embed(images)
    assert together.shape == (19, 512) and together.dtype == torch.float32
    assert torch.equal(engine.embed([images[18], images[3]]), together[[18, 3]])


def test_the_key_follows_precision_size_and_weights_and_nothing_is_loaded_for_it(resnet_ref):
    def key(ref, dtype=torch.float32, **options):
        engine = TorchEngine(ref, pytest.fail, CPU, dtype, **options)
        assert engine.embed([]).shape == (0, 512)
        return engine.key

    larger = resnet_ref.model_copy(update={"image_size": 96})
    keys = [
        key(resnet_ref),
        key(resnet_ref, torch.bfloat16),
        key(larger),
        key(resnet_ref, weights_sha256="1"),
    ]
    assert len(set(keys)) == 4
    assert key(resnet_ref) == keys[0]


def test_a_prepared_engine_loads_nothing_more(resnet, resnet_ref, sample):
    networks = [resnet]
    engine = TorchEngine(resnet_ref, networks.pop, CPU, torch.float32)
    engine.prepare()
    assert not networks
    assert engine.embed(sample[0][:1]).shape == (1, 512)


def test_non_finite_features_are_an_error(resnet, resnet_ref, sample):
    broken = copy.deepcopy(resnet)
    broken.model.layer4[1].bn2.bias[0] = torch.inf
    with pytest.raises(SluiceError, match="non-finite"):
        TorchEngine(resnet_ref, lambda: broken, CPU, torch.float32).embed(sample[0][:1])


def test_running_out_of_memory_shrinks_the_batch_and_loses_no_image():
    sizes = []

    def work(part):
        sizes.append(part.stop - part.start)
        if sizes[-1] > 5:
            raise torch.OutOfMemoryError
        return list(range(part.start, part.stop))

    assert [i for part in in_batches(work, 22, 16) for i in part] == list(range(22))
    assert sizes == [16, 8, 4, 4, 4, 4, 4, 2]


def test_no_memory_for_one_image_is_a_clear_error():
    def work(part):
        raise torch.OutOfMemoryError

    with pytest.raises(SluiceError, match="set device to cpu"):
        in_batches(work, 10, 8)


def test_a_missing_gpu_is_bad_input():
    with pytest.raises(InputError, match="CUDA devices"):
        choose_device("cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_gpu_agrees_with_the_cpu(resnet, resnet_ref, sample):
    gpu = torch.device("cuda")
    images = [*sample[0], np.full((300, 170, 3), 99, np.uint8)]
    exact = TorchEngine(resnet_ref, lambda: resnet, CPU, torch.float32).embed(images)
    fast = TorchEngine(resnet_ref, lambda: copy.deepcopy(resnet), gpu, autocast_dtype(gpu)).embed(images)
    assert torch.cosine_similarity(exact - exact.mean(0), fast - exact.mean(0)).min() > 0.98
