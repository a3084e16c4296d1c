"""The formats by name and by extension. A format's module is imported when it is first used."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

from ssdtable.formats.signatures import explained
from ssdtable.formats.source import Choices, Contents, Part, Source

_TENSORS = ("tensor",)
_COLUMNS = ("id_column", "vector_column", "string_ids")


class Format(NamedTuple):
    module: str
    opener: str
    extensions: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # those of `Choices` that mean something for it
    writes: str | None = None  # "all" rows or the "stored" ones, with the module's `write`
    gzips: bool = False  # it can be read through compression, and written through gzip
    joint: bool = False  # its opener takes all the parts, and not one path at a time

    def open(self, parts: Sequence[Part], choices: Choices) -> list[Source]:
        opener = self._function(self.opener)
        if self.joint:
            return list(opener(parts, choices))
        sources = []
        for part in parts:
            with explained(part.path, part.format):
                sources.append(opener(part.path, choices))
        return sources

    def write(self, file: IO[bytes], contents: Contents) -> None:
        self._function("write")(file, contents)

    def _function(self, name: str) -> Callable[..., Any]:
        return getattr(import_module(f"{__package__}.{self.module}"), name)  # type: ignore[no-any-return]


FORMATS = {
    "npy": Format("npy", "open_npy", (".npy",), writes="all"),
    "npz": Format("npy", "open_npz", (".npz",), (*_TENSORS, "id_column", "string_ids")),
    "safetensors": Format(
        "safetensors",
        "open_parts",
        (".safetensors", ".safetensors.index.json"),
        _TENSORS,
        "all",
        joint=True,
    ),
    "torch": Format("pytorch", "open_torch", (".pt", ".pth", ".ckpt"), _TENSORS),
    "parquet": Format("arrow", "open_parts", (".parquet", ".pq"), _COLUMNS, "stored", joint=True),
    "arrow": Format(
        "arrow", "open_parts", (".arrow", ".arrows", ".feather", ".ipc"), _COLUMNS, joint=True
    ),
    "text": Format(
        "word2vec", "open_text", (".txt", ".vec"), ("id_column", "string_ids"), "stored", True
    ),
    "word2vec": Format("word2vec", "open_word2vec", (), ("string_ids",), "stored", True),
    "glove": Format("word2vec", "open_glove", (), ("id_column", "string_ids"), gzips=True),
    "word2vec-binary": Format("word2vec", "open_binary", (".bin",), ("string_ids",), gzips=True),
    "csv": Format(
        "delimited", "open_delimited", (".csv", ".tsv"), (*_COLUMNS, "header"), gzips=True
    ),
    "fvecs": Format("vecs", "open_fvecs", (".fvecs",)),
    "bvecs": Format("vecs", "open_bvecs", (".bvecs",)),
    "fbin": Format("vecs", "open_fbin", (".fbin",)),
}
FORMATS |= {
    alias: FORMATS[name]._replace(extensions=())
    for alias, name in (("pt", "torch"), ("fasttext", "word2vec"), ("tsv", "csv"))
}


def by_extension(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return next((key for key, each in FORMATS.items() if name.endswith(each.extensions)), None)
