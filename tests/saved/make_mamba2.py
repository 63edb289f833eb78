"""Writes mamba2-transformers.npz, with PyTorch and the `transformers` package's Mamba-2."""

from pathlib import Path

import numpy as np
import torch
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

# Without its kernels, that package normalises all groups together, so this has one.
SIZES = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 6, "n_groups": 1}

if __name__ == "__main__":
    torch.manual_seed(0)
    config = Mamba2Config(**SIZES, use_bias=True, chunk_size=16, time_step_limit=(0.05, 1.0))
    mixer = Mamba2Mixer(config, 0)
    for parameter in mixer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    u, dy = torch.randn(2, 37, 16, requires_grad=True), torch.randn(2, 37, 16)
    y = mixer(u)
    y.backward(dy)
    named = dict(mixer.named_parameters()) | {"u": u}
    arrays = named | {f"d{name}": t.grad for name, t in named.items()} | {"y": y, "dy": dy}
    path = Path(__file__).with_name("mamba2-transformers")
    np.savez(path, **{name: t.detach().numpy() for name, t in arrays.items()})
