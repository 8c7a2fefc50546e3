import os
import subprocess
import sys

import pytest
import torch

from sluice.model import int8, quantise
from sluice.model.engine import TorchEngine
from sluice.model.int8 import Int8Engine, can_run_int8
from sluice.model.resize import squares
from sluice.settings import Settings
from sluice.stages import features
from sluice.stages.features import open_engine, prepare_backbone
from sluice.stages.run import Run

pytestmark = pytest.mark.skipif(not can_run_int8(), reason="needs OpenVINO on x86")


def start(store, **settings):
    return Run.start(
        Settings(store=str(store), backbone="resnet18.tv_in1k", image_size=64, device="cpu", **settings)
    )


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, sample):
    store = tmp_path_factory.mktemp("int8")
    return store, prepare_backbone(start(store), *sample)


def test_a_graph_that_agrees_is_kept_and_used(prepared, sample):
    store, backbone = prepared
    assert backbone.note is None and backbone.int8.similarity > 0.97
    engine = open_engine(start(store), backbone)
    assert isinstance(engine, Int8Engine)
    together = engine.embed(sample[0] * 3)
    assert torch.equal(together[:96], together[192:])
    assert torch.equal(engine.embed([sample[0][41]])[0], together[41])


def test_each_kind_of_machine_has_its_own_key(prepared, monkeypatch):
    store, backbone = prepared
    keys = {open_engine(start(store, precision="fp32"), backbone).key}
    for vnni, bf16 in ((True, True), (True, False), (False, False)):
        monkeypatch.setattr(int8, "cpu_has_vnni", lambda vnni=vnni: vnni)
        monkeypatch.setattr(int8, "cpu_has_bf16", lambda bf16=bf16: bf16)
        keys.add(open_engine(start(store), backbone).key)
    assert len(keys) == 4
    monkeypatch.setattr(int8.platform, "machine", lambda: "aarch64")
    assert isinstance(open_engine(start(store), backbone), TorchEngine)


def test_a_graph_that_disagrees_is_dropped_with_a_note(prepared, sample, tmp_path, monkeypatch):
    store, backbone = prepared
    read = start(store).dataset.store.read
    graph = int8.Graph(read(backbone.int8.topology), read(backbone.int8.weights))
    monkeypatch.setattr(quantise, "quantise", lambda *_: graph)
    monkeypatch.setattr(int8, "squares", lambda images, size: squares(images, size).flip(1).contiguous())
    made = prepare_backbone(start(tmp_path), *sample)
    assert made.int8 is None and "not close enough" in made.note
    assert isinstance(open_engine(start(tmp_path), made), TorchEngine)


def test_another_precision_skips_the_conversion(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_with_int8", pytest.fail)
    assert prepare_backbone(start(tmp_path, precision="half"), *sample).int8 is None


ON_AVX2 = """
import sys
events = []
def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        events.append(event)
        raise OSError("no network in this test")
sys.addaudithook(refuse_network)
import timm, torch
from sluice.model import int8
from sluice.model.backbone import Network
from sluice.model.quantise import fidelity, quantise
from sluice.model.records import BackboneRef
from sluice.records import ObjectRef

torch.manual_seed(0)
model = timm.create_model("test_vit", img_size=32, num_classes=0, init_values=0.7)
network = Network(model, 32)
images = torch.randint(256, (32, 32, 32, 3), dtype=torch.uint8)
graph = quantise(network, images)
int8.cpu_has_vnni = int8.cpu_has_bf16 = lambda: False
ref = BackboneRef(name="", image_size=32, weights=ObjectRef(key="", sha256="", size=0), dim=64, width=128)
features = int8.Int8Engine(ref, lambda: graph, "").embed(list(images.numpy()))
assert fidelity(network(images), features, torch.arange(32) % 3, 64).similarity > 0.99
from openvino_telemetry import Telemetry
assert not Telemetry().consent and not Telemetry()._send_allowed(force_send=True)
assert not events, events
"""


def test_a_vit_converts_silently_without_telemetry_and_runs_on_avx2(tmp_path):
    """In a process of its own, where nothing but our code turns telemetry off: NNCF spares pytest and CI."""
    environment = {name: os.environ[name] for name in ("PATH", "OMP_NUM_THREADS") if name in os.environ}
    environment |= {"HOME": str(tmp_path), "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run([sys.executable, "-c", ON_AVX2], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_stored_graph_runs_without_timm_or_nncf(prepared):
    store, backbone = prepared
    script = """
import sys, numpy
from sluice.model.records import BackboneRef
from sluice.settings import Settings
from sluice.stages.features import open_engine
from sluice.stages.run import Run
run = Run.start(Settings(store=sys.argv[1], device="cpu"))
open_engine(run, BackboneRef.model_validate_json(sys.argv[2])).embed([numpy.zeros((9, 9, 3), "uint8")])
assert not {"timm", "nncf", "torchvision"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, store, backbone.model_dump_json()], check=True)
