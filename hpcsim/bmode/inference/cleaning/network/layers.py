"""What both halves of the network are made of. One small perceptron serves every node of the sky."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu


def quiet_linear(inputs: int, outputs: int) -> nn.Linear:
    """An output layer that starts near zero, so that the untrained network is the plain formula."""
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(0.05)
        layer.bias.zero_()
    return layer


class Layers(nn.Module):
    """Residual layers for each node. After the first, each node hears the mean over the sky."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.context = nn.Linear(width, width)

    def forward(self, hidden: Tensor, area: Tensor) -> tuple[Tensor, Tensor]:
        """The new state (sky, node, width), and the same as an input for a further layer."""
        active = silu(layer_norm(hidden, hidden.shape[-1:]))
        for index, block in enumerate(self.blocks):
            hidden = hidden + block(active) + (self.context(area @ active)[:, None] if index == 1 else 0)
            active = silu(layer_norm(hidden, hidden.shape[-1:]))
        return hidden, active
