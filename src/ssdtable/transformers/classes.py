"""Finds the class of transformers that a checkpoint is to be opened with."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, find_adapter_config_file, is_peft_available

from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.store.files import PathLike

_OF_CODE = ("trust_remote_code", "code_revision")
_OF_THE_HUB = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
)  # fmt: skip


def concrete_class(
    name: PathLike, given: Any, keywords: Mapping[str, Any]
) -> type[PreTrainedModel]:
    """Returns `given`, or what it chooses if it is an auto class, or the checkpoint's own class."""
    if isinstance(given, type) and issubclass(given, PreTrainedModel):
        return given
    if given is not None and not (isinstance(given, type) and hasattr(given, "from_config")):
        raise InvalidTypeError(
            "model_class must be a model class of transformers, or an auto class such as "
            f"AutoModelForCausalLM; it is {given!r:.60}"
        )
    config = _config(name, keywords)
    chosen: Any = given or _saved_with(name, config)
    if issubclass(chosen, PreTrainedModel):
        return cast(type[PreTrainedModel], chosen)
    # An auto class tells its choice only by building a model, which here takes no memory.
    of_code = {key: keywords[key] for key in _OF_CODE if key in keywords}
    with torch.device("meta"):
        return type(chosen.from_config(config, **of_code))


def _config(name: PathLike, keywords: Mapping[str, Any]) -> PreTrainedConfig:
    given = keywords.get("config")
    if isinstance(given, PreTrainedConfig):
        return given
    where = {key: keywords[key] for key in (*_OF_THE_HUB, *_OF_CODE) if key in keywords}
    config: PreTrainedConfig = AutoConfig.from_pretrained(given or _base(name, keywords), **where)
    return config


def _base(name: PathLike, keywords: Mapping[str, Any]) -> Any:
    """Returns `name`, or the checkpoint that it belongs to if it holds PEFT's adapters alone."""
    if not is_peft_available() or Path(name, CONFIG_NAME).exists():
        return name
    where = {key: keywords[key] for key in _OF_THE_HUB if key in keywords}
    file = find_adapter_config_file(str(name), **where)
    return json.loads(Path(file).read_bytes())["base_model_name_or_path"] if file else name


def _saved_with(name: PathLike, config: PreTrainedConfig) -> Any:
    """Returns the class that the config names, or the auto class for its custom code."""
    for architecture in config.architectures or ():
        if found := getattr(transformers, architecture, None):
            return found
        for auto, code in getattr(config, "auto_map", {}).items():
            if str(code).endswith(f".{architecture}") and hasattr(transformers, auto):
                return getattr(transformers, auto)
    raise InvalidValueError(
        f"the config of {name} has architectures={config.architectures}, which names no class of "
        "transformers; pass model_class=, such as AutoModelForCausalLM"
    )
