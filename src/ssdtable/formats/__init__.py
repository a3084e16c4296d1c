"""Files of vectors, into a store and out of it, in bounded memory."""

from ssdtable.formats.exporting import export
from ssdtable.formats.loading import Loaded, load
from ssdtable.formats.reading import read

__all__ = ["Loaded", "export", "load", "read"]
