"""Rewrite a timm ViT for inference, so that it computes the same features with less work."""

import copy
from typing import Any

import torch
from timm.layers import Attention, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from sluice.model.backbone import Network


class LeanBlock(nn.Module):
    """A `Block` with its constant factors folded into the weights, and with a projection each for query, key and
    value, which OpenVINO fuses with the attention instead of copying them apart.

    With `first_only`, it computes the first token alone.
    """

    def __init__(self, block: Any, *, first_only: bool) -> None:
        super().__init__()
        self.first_only, self.heads = first_only, block.attn.num_heads
        self.norm1, self.norm2, self.proj, self.mlp = block.norm1, block.norm2, block.attn.proj, block.mlp
        self.query, self.key, self.value = (_third(block.attn.qkv, part) for part in range(3))
        for linear, scale in (
            (self.query, torch.tensor([block.attn.scale])),
            (self.proj, block.ls1(torch.ones(self.proj.out_features))),
            (self.mlp.fc2, block.ls2(torch.ones(self.mlp.fc2.out_features))),
        ):
            linear.weight = nn.Parameter(linear.weight * scale[:, None])
            if linear.bias is not None:
                linear.bias = nn.Parameter(linear.bias * scale)

    def forward(self, tokens: Tensor) -> Tensor:
        context = asking = self.norm1(tokens)
        if self.first_only:
            tokens, asking = tokens[:, :1], context[:, :1]
        query, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(asking), self.value(context))
        )
        # Written as channels-last to channels-first, this transposition gets a kernel that is twice as fast.
        key = (
            self.key(context)[:, None].permute(0, 3, 1, 2).reshape(len(query), self.heads, query.shape[3], -1)
        )
        attended = (query @ key).softmax(dim=-1) @ value
        tokens = tokens + self.proj(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.norm2(tokens))


def lean(network: Network) -> Network:
    """Return a rewritten copy of a plain ViT, and any other network as it is."""
    if type(network.model) is not VisionTransformer or not all(map(_is_plain, network.model.blocks)):
        return network
    network = copy.deepcopy(network)
    blocks = network.model.blocks
    for number, block in enumerate(list(blocks)):
        first_only = number == len(blocks) - 1 and network.model.global_pool == "token"
        blocks[number] = LeanBlock(block, first_only=first_only)
    return network.eval().requires_grad_(False)


def _is_plain(block: Any) -> bool:
    if type(block) is not Block or type(block.attn) is not Attention or type(block.mlp) is not Mlp:
        return False
    return {name for name, _ in block.attn.named_parameters()} <= {
        "qkv.weight",
        "qkv.bias",
        "proj.weight",
        "proj.bias",
    }


def _third(linear: nn.Linear, part: int) -> nn.Linear:
    third = nn.Linear(
        linear.in_features, linear.out_features // 3, bias=linear.bias is not None, device="meta"
    )
    third.load_state_dict({k: v.chunk(3)[part].clone() for k, v in linear.state_dict().items()}, assign=True)
    return third
