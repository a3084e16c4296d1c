"""A qwen4_exp model with an n-gram table of any size. Only its own contestant imports ssdtable."""

import json
import math
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

HEADS, DIM = 16, 160  # a token reads 16 rows of 320 bytes
PARTS_A_FILE = 64
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


class Figures(NamedTuple):
    seconds_to_open: float
    mib_when_open: float
    tokens_a_second: float
    mib_at_the_end: float
    seconds_in_the_table: float  # for each token


def config(table_bytes: int, toy: bool) -> Qwen4ExpTextConfig:
    """The rest of the model is small, so that a CPU's slow tokens do not hide the table's cost."""
    width = 32 if toy else 256
    return Qwen4ExpTextConfig(
        vocab_size=32 * width,
        hidden_size=width,
        num_hidden_layers=4,
        num_attention_heads=8,
        head_dim=width // 4,
        linear_key_head_dim=width // 8,
        linear_value_head_dim=width // 8,
        linear_num_key_heads=8,
        linear_num_value_heads=16,
        moe_intermediate_size=width // 2,
        shared_expert_intermediate_size=width // 2,
        num_experts=16,
        num_experts_per_tok=4,
        hc_lowrank=width // 8,
        indexer_n_heads=2,
        indexer_kv_heads=1,
        indexer_head_dim=width // 4,
        indexer_budget=256,
        indexer_compress_ratio=4,
        ple_layer_ids=[2],
        ple_embed_dim=HEADS * DIM,
        ngram_vocab_size_base=max(64, table_bytes // (HEADS * DIM * 2)),
        split_ngram_parts=8 if toy or not table_bytes else 512,
        eos_token_id=1,
        architectures=["Qwen4ExpForCausalLM"],
        dtype="bfloat16",
    )


def dense_model(toy: bool) -> Qwen4ExpForCausalLM:
    torch.manual_seed(0)
    return Qwen4ExpForCausalLM(config(0, toy)).to(torch.bfloat16)


def write_checkpoint(folder: Path, dense: Qwen4ExpForCausalLM, table_bytes: int, toy: bool) -> int:
    """Writes the model with a table of about that size, in the stock layout. Returns its bytes."""
    sized = config(table_bytes, toy)
    with torch.device("meta"):
        hashing = Qwen4ExpTextNGramEmbedding(sized, HEADS * DIM, 1)
    owner = TABLE.rpartition(".")[0]
    state = {key: each for key, each in dense.state_dict().items() if not key.startswith(TABLE)}
    state[f"{owner}.ngram_heads_vocab_sizes"] = torch.tensor(hashing.head_vocab_sizes)
    state[f"{owner}.ngram_heads_offsets"] = torch.tensor(hashing.head_offsets)
    dense.save_pretrained(folder, state_dict=state)
    sized.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "dense.safetensors")
    with safe_open(folder / "dense.safetensors", "pt") as opened:
        weight_map = dict.fromkeys(opened.keys(), "dense.safetensors")
    parts = hashing.ngram_embedding.weight.chunk(sized.split_ngram_parts)
    named = [(f"{TABLE}.shard_{number}.weight", len(part)) for number, part in enumerate(parts)]
    for number in range(math.ceil(len(named) / PARTS_A_FILE)):
        some = dict(named[number * PARTS_A_FILE :][:PARTS_A_FILE])
        _write_random_rows(folder / f"table-{number}.safetensors", some)
        weight_map |= dict.fromkeys(some, f"table-{number}.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(rows for _, rows in named) * DIM * 2


def _write_random_rows(path: Path, tensors: dict[str, int]) -> None:
    """Every byte is written, and none is left in the page cache."""
    values = (torch.randn(max(tensors.values()), DIM) / 50).bfloat16().view(torch.uint8).numpy()
    entries, end = {}, 0
    for name, rows in tensors.items():
        span = [end, end := end + rows * DIM * 2]
        entries[name] = {"dtype": "BF16", "shape": [rows, DIM], "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for rows in tensors.values():
            file.write(values[:rows].data)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def open_and_decode(folder: Path, store: Path | None, tokens: int, seed: int) -> Figures:
    """With a `store`, ssdtable opens the model. Sampled tokens make nearly every n-gram new."""
    load: Callable[..., Any] = Qwen4ExpForCausalLM.from_pretrained
    arguments = {}
    if store:
        from ssdtable.transformers import from_pretrained as load

        arguments = {"path": store, "min_bytes": 0, "exclude": ["model.embed_tokens"]}
    start = time.perf_counter()
    model = load(folder, **arguments)
    opening = time.perf_counter() - start, _peak_mib()

    def decode(count: int) -> float:
        prompt = torch.randint(2, model.config.vocab_size, (1, 1))
        start = time.perf_counter()
        model.generate(prompt, do_sample=True, min_new_tokens=count, max_new_tokens=count)
        return time.perf_counter() - start

    torch.manual_seed(seed)
    decode(max(1, tokens // 16))  # brings the dense weights in
    marks, table = [], model.get_submodule(TABLE)
    table.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter()))
    table.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
    seconds = decode(tokens)
    if store:
        assert table.stats().hit_rate < 0.1, "the rows were to be cold"
    return Figures(*opening, tokens / seconds, _peak_mib(), sum(marks) / tokens)
