"""Settings of the backbone and of fine-tuning. Imports no torch."""

from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt

Precision = Literal["auto", "half", "fp32"]


class ModelConfig(BaseModel):
    backbone: str = Field("vit_small_patch14_dinov2.lvd142m", description="A timm name; read by `init`")
    image_size: int = Field(112, ge=16, le=1024, description="The backbone's input; read by `init`")
    weights: str | None = Field(None, description="A file with the backbone's weights; read by `init`")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="CUDA if there is one")
    precision: Precision = Field("auto", description="`half` and `fp32` turn the int8 path off")
    unfreeze: NonNegativeInt | Literal["all"] = Field(0, description="How many last blocks to fine-tune")
    epochs: int = Field(2, ge=1, description="Passes over the dataset when blocks are unfrozen")
    learning_rate: float = Field(2e-5, gt=0, description="The peak rate for unfrozen blocks")
