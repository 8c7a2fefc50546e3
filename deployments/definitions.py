"""Applying `prefect.yaml` from `serve`, with the work pool and the schedule that the settings choose."""

from contextlib import suppress
from importlib.resources import files
from typing import Any
from uuid import UUID

import yaml
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from sluice.errors import InputError
from sluice.flows.backlog import ARRIVAL_FLOW, SWEEP_FLOW
from sluice.settings import Settings

# Importing the flows to learn these would cost `serve` the time and memory of torch.
_FLOWS = {
    "sluice.flows.inbox.arrival": (ARRIVAL_FLOW, ("dataset", "batch")),
    "sluice.flows.inbox.sweep": (SWEEP_FLOW, ()),
}


def sweep_schedule(settings: Settings) -> CronSchedule:
    try:
        return CronSchedule(cron=settings.sweep_cron)
    except ValidationError:
        raise InputError(
            f"Bad setting: sweep_cron = {settings.sweep_cron!r} is not a cron line such as '*/10 * * * *'."
        ) from None


def require_pool(name: str, *, create: bool) -> None:
    """With `create`, make sure of a pool for process workers. Otherwise any type of pool will do."""
    with get_client(sync_client=True) as client:
        if create:
            template = ProcessWorker.get_default_base_job_template()
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))
        try:
            kind = client.read_work_pool(name).type
        except ObjectNotFound:
            raise InputError(
                f"The Prefect server has no work pool {name!r}. Start its worker first."
            ) from None
    if create and kind != "process":
        raise InputError(f"The work pool {name!r} is for {kind} workers. Add --no-worker, or set work_pool.")


def deploy(settings: Settings) -> None:
    """Create or update the deployments and their trigger."""
    definitions = yaml.safe_load(files("sluice.deployments").joinpath("prefect.yaml").read_text())
    pool = settings.work_pool
    with get_client(sync_client=True) as client:
        for definition in definitions["deployments"]:
            flow, parameters = _FLOWS[definition["entrypoint"]]
            schedule = DeploymentScheduleCreate(schedule=sweep_schedule(settings))
            deployment = client.create_deployment(
                client.create_flow_from_name(flow),
                name=pool,
                entrypoint=definition["entrypoint"],
                description=definition["description"],
                work_pool_name=pool,
                job_variables=definition["work_pool"].get("job_variables"),
                pull_steps=definitions["pull"],
                schedules=[schedule] if "schedules" in definition else [],
                parameter_openapi_schema={
                    "type": "object",
                    "properties": {name: {"type": "string", "title": name} for name in parameters},
                    "required": list(parameters),
                },
            )
            _replace_triggers(client, deployment, definition.get("triggers", ()), pool)


def _replace_triggers(
    client: SyncPrefectClient, deployment: UUID, triggers: list[dict[str, Any]], pool: str
) -> None:
    client.delete_resource_owned_automations(f"prefect.deployment.{deployment}")
    for definition in triggers:
        trigger = DeploymentEventTrigger(**definition | {"match": {"sluice.work-pool": pool}})
        trigger.set_deployment_id(deployment)
        client.create_automation(trigger.as_automation())
