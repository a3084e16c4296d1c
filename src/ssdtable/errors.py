"""Every error derives from `Error`, and from the builtins that torch or Python would raise."""


class Error(Exception):
    """The base of all of ssdtable's errors."""


class InvalidValueError(Error, ValueError, RuntimeError):
    """An argument has a wrong value or shape. Nothing was changed."""


class BadFileError(InvalidValueError):
    """A file to load is malformed, or ambiguous. Nothing was changed."""


class InvalidTypeError(Error, TypeError, ValueError, RuntimeError):
    """An argument has a wrong type or dtype. Nothing was changed."""


class IdOutOfRangeError(Error, IndexError, RuntimeError):
    """An id is outside its table. Nothing was changed."""


class NotFoundError(Error, KeyError):
    """There is no table, snapshot or token of that name, or a commit has no dense weights."""

    __str__ = Exception.__str__  # KeyError would quote the whole message


class UnsupportedError(Error, NotImplementedError):
    """The request is valid in torch, TorchRec or FBGEMM, but ssdtable cannot do it."""


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


class NoWeightError(Error, AttributeError):
    """An operation needs every row of a weight whose rows are in a store."""


class StateError(Error, RuntimeError):
    """The store is closed, read-only, inherited through a fork or stopped by a failure."""


class OutOfMemoryError(Error, RuntimeError):
    """A GPU has no room. The store is intact. It is also a `torch.cuda.OutOfMemoryError`."""


class StorageError(Error, OSError):
    """The disk or the file system refused an operation."""


class StoreNotFoundError(StorageError, FileNotFoundError):
    """There is no store at the path."""


class StoreExistsError(StorageError, FileExistsError):
    """A store cannot be created because something is at the path already."""


class StoreLockedError(StorageError, RuntimeError):
    """Another writer has the store, or a snapshot to delete is being read."""


class CorruptionError(StorageError):
    """A file of the store is damaged or missing."""


class InitFileError(StorageError):
    """A file that a table starts from is missing, has changed, or has a row that is not finite."""


class NewerFormatError(StorageError):
    """The store was written by a later version of ssdtable."""


class SsdtableWarning(UserWarning):
    """The category of all of ssdtable's warnings."""
