"""Settings of unattended operation."""

from typing import Self

from pydantic import BaseModel, Field, SecretStr, model_validator


class ServeConfig(BaseModel):
    """The secrets are excluded from every dump, so they reach no parameter, manifest or report."""

    host: str = Field(
        "127.0.0.1", description="Where `serve` listens; beyond loopback it needs authentication"
    )
    port: int = Field(4200, ge=1, le=65535, description="Of the Prefect server and UI that `serve` starts")
    poll_seconds: float = Field(5, ge=0, description="Between two looks at the inbox; 0 turns polling off")
    notify_port: int | None = Field(None, ge=1, le=65535, description="Where bucket notifications are posted")
    notify_token: SecretStr | None = Field(
        None, exclude=True, description="The bearer token that bucket notifications must carry"
    )
    sweep_cron: str = Field("*/10 * * * *", description="When the inbox is swept for what was missed")
    max_attempts: int = Field(3, ge=1, description="Runs that a batch may fail before it is set aside")
    concurrent_runs: int = Field(1, ge=1, description="Batches that one `serve` screens at a time")
    work_pool: str = Field("sluice", min_length=1, description="The Prefect work pool of the deployments")
    webhook_url: SecretStr | None = Field(
        None, exclude=True, description="Receives a JSON POST for every block, alarm and batch set aside"
    )
    report_url: str | None = Field(None, description="A web address of the store's root, for links in the UI")
    gpu_slots: int = Field(1, ge=1, description="Tasks that may use one GPU at a time")
    dask_scheduler: str | None = Field(None, description="Address of a Dask scheduler for per-partition work")

    @model_validator(mode="after")
    def _webhook_is_a_web_address(self) -> Self:
        # Not a field's validator, whose error would repeat the value.
        if self.webhook_url and not self.webhook_url.get_secret_value().startswith(("http://", "https://")):
            raise ValueError("webhook_url must start with https:// or http://")
        return self
