"""`ssdtable verify`."""

from argparse import Namespace

from ssdtable.cli.display import progress_bar, status_line
from ssdtable.store.inspection import non_finite_rows, verify
from ssdtable.store.store import Store


def run(arguments: Namespace) -> int:
    with progress_bar() as progress:
        verdict = verify(arguments.store, None, progress, arguments.init_files)
    parts = {"The last commit": verdict.commit}
    parts |= {f'Snapshot "{name}"': damage for name, damage in verdict.snapshots.items()}
    for part, damage in parts.items():
        print(f"{part} is {'damaged:' if damage else 'whole.'}")
        for message in damage:
            print(f"  {message.removeprefix('the store is damaged: ')}")
    if verdict.commit and not all(verdict.snapshots.values()):
        print("To go on from a whole snapshot, run: ssdtable snapshot STORE restore NAME")
    if verdict.unchecked:
        print("Rows in the files that tables start from have no checksums, and were only sampled.")
    finite = bool(verdict.commit) or _report_non_finite(arguments.store)
    return 0 if verdict.whole and finite else 1


def _report_non_finite(path: str) -> bool:
    """Returns whether every stored row of the last commit is finite."""
    with Store.open(path, read_only=True) as store, status_line() as announce:
        announce("Looking for NaN and infinity")
        found = {name: non_finite_rows(store, name) for name in store.tables}
    for name, (count, lowest) in found.items():
        if count:
            print(f'Table "{name}" has NaN or infinity in {count:,} of its rows, from id {lowest}.')
    if spoiled := any(count for count, _ in found.values()):
        print("To reset those rows, call Store.reset_non_finite(), and commit.")
    return not spoiled
