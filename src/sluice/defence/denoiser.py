"""The denoising network of Data Washing and of IDA's reconstruction error."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sluice.errors import SluiceError
from sluice.model.device import autocast_dtype

_WIDTH = 48
_BLOCKS = 3
_BATCH = 24
_NOISE_RANGE = (0.01, 0.2)


class Denoiser(nn.Module):
    """Convolutional, so it takes any size, and told the noise level, so one network serves every strength."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Conv2d(13, _WIDTH, 3, padding=1)
        self.blocks = nn.ModuleList(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1) for _ in range(_BLOCKS))
        self.decode = nn.Conv2d(_WIDTH, 12, 3, padding=1)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, level: Tensor | float) -> Tensor:
        height, width = images.shape[-2:]
        level = torch.as_tensor(level, device=images.device).reshape(-1, 1, 1, 1)
        even = F.pad(images, (0, width % 2, 0, height % 2), mode="replicate")
        folded = F.pixel_unshuffle(even - 0.5, 2)
        # Dividing by the level's root keeps weak noise visible to the network without letting edges swamp it.
        inputs = torch.cat([folded / level.sqrt(), (level.log() + 3).expand_as(folded[:, :1])], dim=1)
        dtype = autocast_dtype(images.device)
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            hidden = self.encode(inputs.contiguous(memory_format=torch.channels_last))
            for block in self.blocks:
                hidden = block(F.relu(hidden)).add_(hidden)
            noise = self.decode(hidden)
        return images - level * F.pixel_shuffle(noise.float(), 2)[..., :height, :width]


def train_denoiser(
    crops: Tensor, *, steps: int, seed: int, device: torch.device, advance: Callable[[int], None]
) -> Denoiser:
    """Train on (N, 3, S, S) byte crops of trusted images, with Gaussian noise of every level."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        denoiser = Denoiser().to(device)
    nn.init.zeros_(denoiser.decode.weight)
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(denoiser.parameters(), betas=(0.9, 0.97), fused=True)
    low, high = _NOISE_RANGE
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * min((step + 1) / 20, 1, 2 * (1 - step / steps))
        clean = crops[torch.randint(len(crops), (_BATCH,), generator=generator)].float() / 255
        clean = (clean.flip(3) if step % 2 else clean).to(device)
        level = (low * (high / low) ** torch.rand(_BATCH, 1, 1, 1, generator=generator)).to(device)
        noisy = (clean + level * torch.randn(clean.shape, generator=generator).to(device)).clamp(0, 1)
        loss = ((denoiser(noisy, level) - clean) / level).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(denoiser.parameters(), 1.0).isfinite():
            raise SluiceError("Training the denoiser diverged. Run `sluice init` again with another seed.")
        optimizer.step()
        advance(1)
    return denoiser.eval().requires_grad_(False)
