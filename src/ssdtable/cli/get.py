"""`ssdtable get`."""

import os
import re
import sys
from argparse import Namespace

from ssdtable import _core
from ssdtable._arguments import INT64_MAX, INT64_MIN
from ssdtable.cli.display import print_json, shown_token
from ssdtable.cli.opening import opened_to_read
from ssdtable.errors import InvalidValueError, NotFoundError
from ssdtable.store.inspection import has_tokens


def run(arguments: Namespace) -> int:
    name, words = arguments.table, arguments.rows
    with opened_to_read(arguments) as store:
        named = has_tokens(store, name)
        found = [-1] * len(words)
        if named and not arguments.ids:
            found = store.ids_of(name, map(os.fsencode, words), missing=-1).tolist()
        ids = [_id(name, w, named) if at < 0 else at for w, at in zip(words, found, strict=True)]
        rows = store.read(name, ids)
        tokens = store.tokens_of(name, ids) if named else [None] * len(ids)
    for word, at, token in zip(words, found, tokens, strict=True):
        if at < 0 and not arguments.ids and token and token.isdecimal():
            raise NotFoundError(f'table "{name}" has no token {word!r}; for ids, pass --ids')
    if arguments.json:
        listed = zip(ids, tokens, rows.tolist(), strict=True)
        print_json([dict(zip(("id", "token", "row"), each, strict=True)) for each in listed])
        return 0
    lines = _core.format_rows(rows).splitlines(keepends=True)
    for word, token, line in zip(words, tokens, lines, strict=True):
        label = word if token is None else token
        sys.stdout.buffer.write(shown_token(label.encode(errors="surrogateescape")) + line)
    return 0


def _id(table: str, word: str, named: bool) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}", word):
        lack = "has no token" if named else "has no tokens, and this is not an id:"
        raise NotFoundError(f'table "{table}" {lack} {word!r}')
    if not INT64_MIN <= (number := int(word)) < 2**64:
        raise InvalidValueError(f"id {word} does not fit 64 bits")
    return number - 2**64 if number > INT64_MAX else number
