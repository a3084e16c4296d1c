"""Opens, trains and saves transformers 5.27 models whose large tables stay on SSD."""

from importlib.util import find_spec

from ssdtable.errors import MissingExtraError

if not (find_spec("transformers") and find_spec("accelerate")):
    raise MissingExtraError(
        "ssdtable.transformers needs transformers and accelerate: "
        "pip install 'ssdtable[transformers]'"
    )

from ssdtable.transformers.opening import from_pretrained
from ssdtable.transformers.saving import save_pretrained
from ssdtable.transformers.trainer import Trainer

__all__ = ["Trainer", "from_pretrained", "save_pretrained"]
