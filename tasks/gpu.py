"""Tasks share a GPU through one of Prefect's global concurrency limits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from prefect.client.orchestration import get_client
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists

from sluice.model.device import choose_device
from sluice.settings import Settings

# The shortest that Prefect allows. The server takes a slot back once its holder stops renewing the lease.
_LEASE_SECONDS = 60


def device_slot(settings: Settings) -> AbstractContextManager[None]:
    """Hold a slot of the GPU that the settings choose. A CPU needs none."""
    device = choose_device(settings.device)
    return nullcontext() if device.type != "cuda" else _gpu_slot(device, settings.gpu_slots)


@contextmanager
def _gpu_slot(device: torch.device, slots: int) -> Iterator[None]:
    # By UUID, because every container calls its own GPU cuda:0.
    with slot(f"sluice-gpu-{torch.cuda.get_device_properties(device).uuid}", slots):
        try:
            yield
        finally:
            torch.cuda.empty_cache()  # The next holder may be another process.


@contextmanager
def slot(name: str, slots: int) -> Iterator[None]:
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.upsert_global_concurrency_limit_by_name(name, slots)
    # A lost lease only lets another task in early, and that one answers a full GPU with smaller batches.
    with concurrency(name, strict=True, lease_duration=_LEASE_SECONDS, raise_on_lease_renewal_failure=False):
        yield
