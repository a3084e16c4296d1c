"""Running tests that name no device with their caches on one."""

import functools

from ssdtable.nn import Embedding, EmbeddingBag, EmbeddingTables
from ssdtable.nn.module import TableModule


def redirect_modules(monkeypatch, device):
    """A module that is made without `device=` has its cache there, and its results on the CPU."""
    construct = TableModule.__init__

    def on_the_device(self, features, given, options):
        construct(self, features, given or device, options)
        self.redirected = given is None

    def to_the_cpu(method):
        @functools.wraps(method)
        def call(self, *arguments, **named):
            out = method(self, *arguments, **named)
            return out.cpu() if self.redirected else out

        return call

    monkeypatch.setattr(TableModule, "__init__", on_the_device)
    monkeypatch.setattr(TableModule, "_read", to_the_cpu(TableModule._read))
    for kind in (Embedding, EmbeddingBag, EmbeddingTables):
        monkeypatch.setattr(kind, "forward", to_the_cpu(kind.forward))
