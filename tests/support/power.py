"""What a folder could hold after a power cut, at each step of some work."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

# Whose entries reached the disk without being synced: no folder's, the top one's, or all.
EAGER = (lambda depth: False, lambda depth: depth <= 1, lambda depth: True)
DISPOSABLE = {"work", "scratch", "trash"}


class Disk:
    """Contents and entries last only once Python has synced them. RocksDB syncs its own SSTs."""

    def __init__(self, root):
        self.root = root.stat().st_ino
        self.descriptors, self.synced = {}, {}
        self.images = {}  # a tuple of (path, contents or None), to what `expected` was then
        self.expected = None
        self._open(root)
        for entry in (root, *root.rglob("*")):
            self.synced[self._open(entry)] = self._now(entry.stat().st_ino)

    def _open(self, path):
        """Keeps every inode alive, so that its number is not reused."""
        descriptor = os.open(path, os.O_RDONLY)
        inode = os.fstat(descriptor).st_ino
        if self.descriptors.setdefault(inode, descriptor) != descriptor:
            os.close(descriptor)
        return inode

    def _now(self, inode):
        path = Path(f"/proc/self/fd/{self.descriptors[inode]}")
        if not path.is_dir():
            return path.read_bytes()
        return {e.name: self._open(e) for e in path.iterdir() if e.name not in DISPOSABLE}

    def _files(self, inode, path, eager):
        if not Path(f"/proc/self/fd/{self.descriptors[inode]}").is_dir():
            if path.suffix == ".sst" and inode not in self.synced:
                self.synced[inode] = self._now(inode)
            yield path, self.synced.get(inode, b"")
            return
        yield path, None
        entries = self._now(inode) if eager(len(path.parts)) else self.synced.get(inode, {})
        for name, child in sorted(entries.items()):
            yield from self._files(child, path / name, eager)

    def cut(self):
        for eager in EAGER:
            image = tuple(self._files(self.root, Path(), eager))
            self.images.setdefault(image, []).append(self.expected)

    @contextmanager
    def watched(self):
        def watch(name):
            real = getattr(os, name)

            def call(first, *others, **named):
                self.cut()
                real(first, *others, **named)
                if name == "fsync":
                    inode = self._open(f"/proc/self/fd/{first}")
                    self.synced[inode] = self._now(inode)
                self.cut()

            return mock.patch.object(os, name, call)

        with ExitStack() as patches:
            for name in ("fsync", "replace", "rename", "mkdir", "rmdir"):
                patches.enter_context(watch(name))
            yield
        for descriptor in self.descriptors.values():
            os.close(descriptor)


def restore(image, folder):
    for path, contents in image:
        if contents is None:
            (folder / path).mkdir()
        else:
            (folder / path).write_bytes(contents)
