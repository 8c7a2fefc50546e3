"""Settings of the defence."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator


class DefenceConfig(BaseModel):
    sanitizer: Literal["auto", "spia", "rpia"] = "auto"
    parts: int | None = Field(None, ge=1, description="n of SPIA and RPIA")
    rounds: int = Field(100, ge=1, description="k of RPIA")
    delta: float = Field(0.2, ge=0, le=1, description="The accuracy that a part may fall short by")
    washing: Literal["validated", "paper"] = "validated"
    reconstruction_cutoff: float | None = Field(None, gt=0, description="Replaces the calibrated cut-off")
    collision_cutoff: float | None = Field(None, gt=0, description="Replaces the calibrated cut-off")
    denoiser_steps: int = Field(1500, ge=1)
    holdout_share: float = Field(0.2, gt=0, lt=1, description="Set aside by `init` without a holdout")

    @model_validator(mode="after")
    def _parts_need_a_partition_algorithm(self) -> Self:
        if self.parts is not None and self.sanitizer == "auto":
            raise ValueError("parts applies to SPIA and RPIA only: add --sanitizer spia or --sanitizer rpia")
        return self
