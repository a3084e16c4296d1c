"""Small random checkpoints of language models with large tables, as transformers saves them."""

import torch
import transformers

from ssdtable.nn import hosts
from ssdtable.transformers import from_pretrained
from tests.support.stores import same_bits

VOCABULARY = 96

GEMMA = {
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "intermediate_size": 32,
    "global_head_dim": 8,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
QWEN = {
    "layer_types": ["linear_attention", "indexed_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "hc_count": 2,
    "hc_lowrank": 4,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 12,  # more than ten, so that their order is not that of the alphabet
    "indexer_n_heads": 1,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
KINDS = {
    "gemma4": ("Gemma4ForCausalLM", GEMMA),
    "qwen4_exp": ("Qwen4ExpForCausalLM", QWEN),
}
TABLES = {
    "gemma4": "model.embed_tokens_per_layer",
    "qwen4_exp": "model.layers.0.ple.ple_embedding.ngram_embedding",
}
MIN_BYTES = 8000  # between the size of those tables in bfloat16 and that of the others in float32


def class_of(kind):
    return getattr(transformers, KINDS[kind][0])


def random_model(kind, dtype=torch.float32, seed=0, **changes):
    """No weight is zero, so that the padding row and every layer show in the logits."""
    config = class_of(kind).config_class(**SHARED | KINDS[kind][1] | changes)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = class_of(kind)(config)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 5)
    return model.to(dtype)


def checkpoint(folder, kind, dtype=torch.float32, seed=0, max_shard_size="12KB", **changes):
    random_model(kind, dtype, seed, **changes).save_pretrained(
        folder, max_shard_size=max_shard_size
    )
    return folder


def tokens(sequences=2, length=12, seed=0):
    """They include the padding id."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, VOCABULARY, (sequences, length), generator=generator)
    ids[0, 3] = 0
    return ids


@torch.no_grad()
def logits(model):
    return model.eval()(tokens().to(model.device)).logits


def same(a, b):
    return a.dtype == b.dtype and same_bits(a.detach().float(), b.detach().float())


def stock(kind, folder, **keywords):
    """Returns the model as transformers alone loads it, which must find every weight."""
    model, info = class_of(kind).from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(info.values()), info
    return model


def opened(folder, path, **keywords):
    return from_pretrained(folder, path, **{"min_bytes": MIN_BYTES, "cache": "1MiB"} | keywords)


def table_of(model):
    (table,) = hosts.tables_of(model).values()
    return table


def rows_of(model):
    table = table_of(model)
    return table.read(torch.arange(table.num_embeddings))


def take_a_step(model):
    model(tokens(), labels=tokens()).loss.backward()
    table_of(model).optimizer.step()
    model.zero_grad()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
