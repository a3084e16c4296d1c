"""`ssdtable info`."""

import json
from argparse import Namespace
from typing import Any

from ssdtable._sizes import format_size
from ssdtable.cli.display import print_json, print_table
from ssdtable.store.inspection import describe
from ssdtable.store.store import Store


def run(arguments: Namespace) -> int:
    with Store.open(arguments.store, read_only=True) as store:
        info = describe(store, count_rows=arguments.count)
    if arguments.json:
        print_json(info)
        return 0
    kind = "Published store" if info["published"] else "Store"
    print(f"{kind} at {info['path']}: format {info['format']}, seed {info['seed']}")
    print(f"Commit {info['commit']} of {info['time']}: {format_size(info['disk_bytes'])} on disk")
    if info["meta"]:
        print(f"Meta: {json.dumps(info['meta'])}")
    if info["staged_bytes"]:
        print(f"An unfinished load or init holds {format_size(info['staged_bytes'])}, for --resume")
    print()
    header = ("table", "rows", "dim", "dtype", "full size", "stored rows", "optimizer", "step")
    print_table(header, [_table_row(table) for table in info["tables"]])
    for table in info["tables"]:
        if files := table["init"].get("files"):
            more = f" and {len(files) - 1} more" if len(files) > 1 else ""
            print(f'Table "{table["name"]}" reads its other rows from {files[0]["path"]}{more}.')
    if info["snapshots"]:
        print()
        print_snapshots(info["snapshots"])
    return 0


def _table_row(table: dict[str, Any]) -> tuple[object, ...]:
    bounded, stored = table["rows"] is not None, table["stored_rows"]
    return (
        table["name"],
        f"{table['rows']:,}" if bounded else "any",
        table["dim"],
        table["dtype"],
        format_size(table["full_bytes"]) if bounded else "-",
        "yes" if stored is None else f"{stored:,}",
        table["optimizer"] or "-",
        f"{table['step']:,}",
    )


def print_snapshots(snapshots: list[dict[str, Any]]) -> None:
    rows = [
        (s["name"], "damaged", "", "", "")
        if s["damaged"]
        else (
            s["name"],
            s["time"],
            format_size(s["disk_bytes"]),
            format_size(s["unshared_bytes"]),
            json.dumps(s["meta"]),
        )
        for s in snapshots
    ]
    print_table(("snapshot", "taken", "size", "held by it alone", "meta"), rows)
