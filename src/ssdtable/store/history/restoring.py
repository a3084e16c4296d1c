"""Returns some of a store's tables to their state in a snapshot, which may be another store's.

Going back to a whole snapshot takes hard links and no time, but moves every table. So it is done
only when the request covers every table that differs. Otherwise the tables are copied.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from ssdtable.store.arrays import Addresses
from ssdtable.store.bulk.naming import copy_entries, copy_tokens
from ssdtable.store.bulk.staging import SstSequence, Staging, staged
from ssdtable.store.engines.tuning import MIN_IO_MEMORY
from ssdtable.store.files import has_direct_io
from ssdtable.store.history.commit import ROWS, Commit
from ssdtable.store.manifest import StoredTable
from ssdtable.store.rows.codec import Codec
from ssdtable.store.rows.storage import Storage
from ssdtable.store.table import SKETCH_PAGE_BYTES
from ssdtable.store.workers import Failure
from ssdtable.store.workspace import Workspace


def restore_tables(space: Workspace, snapshot: Commit, sources: Mapping[str, str]) -> None:
    """`sources` maps tables here to the snapshot's, of the same shapes. The caller is in a job."""
    theirs = snapshot.manifest.tables
    with space.transaction(write=True):
        space.find_new_files(theirs[source] for source in sources.values())
        ours = {stored.table.name: stored.revision for stored in space.catalog}
        # A revision is a commit's id, so tables of other names may have it too.
        alike = {name for name in ours if name in theirs and ours[name] == theirs[name].revision}
        renamed = {name for name, source in sources.items() if name != source}
        if ours.keys() == theirs.keys() == alike | sources.keys() and not renamed:
            space.switch(snapshot)
            return
    direct_io = has_direct_io(snapshot.file_paths[0])
    tuning = replace(space.storage.tuning, io_memory=MIN_IO_MEMORY, direct_io=direct_io)
    source = Storage(
        space.settings.engine, snapshot.path / ROWS, tuning, True, Failure(), space.init_files
    )
    with closing(source), staged(space) as staging:
        names, files = [n for n in sources if n in renamed or n not in alike], SstSequence(staging)
        places = space.catalog.file_places()
        copies = [
            _copy(source, theirs[sources[name]].with_files_at(places), staging, name, files)
            for name in names
        ]
        files.finish()
        staging.finish(copies)


def _copy(
    storage: Storage, source: StoredTable, staging: Staging, name: str, files: SstSequence
) -> StoredTable:
    target = staging.target(name, overwrite=True)._replace(
        table=replace(source.table, name=name),
        key=source.key,
        former_files=source.former_files,
        step=source.step,
        written_step=source.written_step,
        counted_step=source.counted_step,
        step_times=source.step_times,
        revision=source.revision if name == source.table.name else None,
    )
    if source.optimizer:
        target = target.trained_with(source.optimizer, source.fields)
    reader, writer = Codec([source], source.fields), Codec([target], source.fields)
    for ids, records in storage.scan_all(source, reader):
        addresses = Addresses.in_table(0, ids)
        files.add(writer.keys(addresses), writer.encode(addresses, records))
    counts = source.counts and copy_entries(storage, source.counts, [SKETCH_PAGE_BYTES], files)
    tokens = source.tokens and copy_tokens(storage, source.tokens, files)
    return target._replace(counts=counts, tokens=tokens)
