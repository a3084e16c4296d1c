"""A small model's checkpoint, with one table split among tensors and files."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

PATTERN = "table.shard_*.weight"
SIZES = (3, 1, 40, 0, 7, 2, 2, 9, 1, 5, 6, 300)  # shard_10 must follow shard_9
ROWS, DIM = sum(SIZES), 7


def save_checkpoint(folder, dtype="float32", seed=0, dim=DIM):
    """Deals the tensors to three files, with an index. Returns the whole table as float32."""
    folder.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(seed).normal(size=(ROWS, dim))
    whole = torch.from_numpy(values).to(getattr(torch, dtype))
    files = [{f"bias{n}": torch.ones(3, dtype=torch.int8)} for n in range(3)]
    files[0]["head.weight"] = torch.ones(4, dim)
    for n, part in enumerate(whole.split(SIZES)):
        files[n % 3][f"table.shard_{n}.weight"] = part.clone()
    places = {}
    for n, tensors in enumerate(files):
        save_file(tensors, folder / f"model-{n}.safetensors")
        places |= dict.fromkeys(tensors, f"model-{n}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return whole.float().numpy()
