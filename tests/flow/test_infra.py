"""The files of infra/ and deployments/, each given to the tool that reads it."""

import os
import subprocess
import sys

import pytest
from botocore.exceptions import ClientError
from flow.harness import PATIENCE, ROOT, Forked, assert_verifies, batch, eventually, run, start
from flow.stack import INFRA, make_secrets, minio, require, serving

POINTER = "datasets/default/current.json"


@pytest.fixture(scope="module")
def bucket(template_store, tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as server:
        server.load(template_store)
        yield server


def act_as(bucket, role, monkeypatch):
    for name, value in bucket.env(role).items():
        monkeypatch.setenv(name, value)


def assert_denied(call, **arguments):
    with pytest.raises(ClientError, match="AccessDenied"):
        call(Bucket="sluice", **arguments)


def test_an_uploader_writes_to_the_inbox_and_nothing_else(bucket):
    uploader, key = bucket.client("uploader"), "inbox/default/b/1.png"
    uploader.put_object(Bucket="sluice", Key=key, Body=b"x")
    for other in (POINTER, "datasets/default/arrivals/a.json", "cache/x", "inbox-2/x", "inbox"):
        assert_denied(uploader.put_object, Key=other, Body=b"x")
    for each in (key, POINTER):
        assert_denied(uploader.get_object, Key=each)
        assert_denied(uploader.delete_object, Key=each)
    assert_denied(uploader.copy_object, Key=key, CopySource=f"sluice/{POINTER}")
    assert_denied(uploader.list_objects_v2)


def test_a_worker_may_run_a_batch_but_not_touch_the_inbox(api, bucket, tmp_path, monkeypatch):
    bucket.drop("by-hand", batch(tmp_path, 16), finished=False)
    act_as(bucket, "worker", monkeypatch)
    assert run("s3://sluice/inbox/default/by-hand/", "s3://sluice").json["decision"] == "promoted"
    assert_denied(bucket.client("worker").put_object, Key="inbox/default/b/_SUCCESS", Body=b"")
    assert_denied(bucket.client("worker").delete_object, Key="inbox/default/by-hand/batch-16.parquet")
    assert_verifies("s3://sluice")


def test_a_reader_exports_but_writes_nothing(bucket, tmp_path, monkeypatch):
    act_as(bucket, "reader", monkeypatch)
    result = start("export", tmp_path / "out", "--store", "s3://sluice").result()
    assert result.exit_code == 0, result.output
    assert_denied(bucket.client("reader").put_object, Key=POINTER, Body=b"")


def test_a_bucket_notification_starts_a_run_of_what_prefect_deploy_made(api, bucket, tmp_path, monkeypatch):
    act_as(bucket, "worker", monkeypatch)
    api.post("/work_pools/", name="sluice", type="process", base_job_template=template())
    command = ["deploy", "--all", "--no-prompt", "--prefect-file", ROOT / "deployments/prefect.yaml"]
    subprocess.run([sys.executable, "-m", "prefect", *command], check=True, cwd=tmp_path, timeout=PATIENCE)
    by_prefect = deployed(api)

    env = {
        "SLUICE_POLL_SECONDS": "0",
        "SLUICE_NOTIFY_PORT": str(bucket.notify_port),
        "SLUICE_NOTIFY_TOKEN": bucket.secrets["NOTIFY_TOKEN"],
    }
    with serving(tmp_path / "serve.log", env, "--store", "s3://sluice", "--no-deploy"):
        bucket.drop("vendor a+b é", batch(tmp_path, 17))
        eventually(lambda: "Promoted" in api.states("default/vendor a+b é"), "the run")

    assert Forked(apply).result().exit_code == 0
    assert deployed(api) == by_prefect


def template():
    from prefect.workers.process import ProcessWorker

    return ProcessWorker.get_default_base_job_template()


def apply():
    from sluice.deployments.definitions import deploy
    from sluice.settings import Settings

    deploy(Settings())


def deployed(api):
    """Return what matters of the deployments and their triggers."""
    fields = ("id", "name", "entrypoint", "work_pool_name", "job_variables", "pull_steps")
    deployments = {
        each["entrypoint"]: (
            [each[field] for field in fields],
            [schedule["schedule"]["cron"] for schedule in each["schedules"]],
            list(each["parameter_openapi_schema"]["properties"]),
        )
        for each in api.post("/deployments/filter")
    }
    (automation,) = api.post("/automations/filter")
    trigger = [automation["trigger"][field] for field in ("expect", "match", "for_each", "posture")]
    return deployments, trigger, automation["actions"]


def test_compose_is_valid_and_has_no_default_password(tmp_path):
    require("docker-compose")
    make_secrets(tmp_path)
    files = ["-f", INFRA / "compose.yaml", "-f", INFRA / "compose.cuda.yaml"]

    def config(env_file):
        command = ["docker-compose", "--env-file", env_file, *files, "config", "--quiet"]
        return subprocess.run(command, capture_output=True, text=True)

    assert config(tmp_path / "env").returncode == 0
    assert "run ./make-env.sh" in config(os.devnull).stderr


def test_the_kubernetes_manifests_build():
    require("kustomize")
    built = subprocess.run(
        ["kustomize", "build", INFRA / "kubernetes"], capture_output=True, text=True, check=True
    )
    assert "image: sluice:cpu" in built.stdout and "nvidia.com/gpu" in built.stdout
