"""Loads files of vectors into a store, and exports tables to files, in bounded memory."""

from ssdtable.formats.exporting import export
from ssdtable.formats.loading import Loaded, load
from ssdtable.formats.reading import read

__all__ = ["Loaded", "export", "load", "read"]
