"""kill -9 at random moments: the store opens at the last acknowledged commit, or the next."""

import multiprocessing
import random
import signal
import time
from collections import Counter
from contextlib import suppress

from ssdtable.store.inspection import verify
from tests.support import history

MOVES = ("recovery", *dict.fromkeys(history.Writer.MOVES))


def test_kills(path, engine, stress):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.history"])
    rng, killed_in = random.Random(0), Counter()
    current, snapshot = history.create(path, engine), None
    for turn in range(1001 if stress else 21):
        ours, theirs = context.Pipe(duplex=False)
        writer = context.Process(
            target=history.work_until_killed, args=(path, engine, turn, theirs)
        )
        writer.start()
        theirs.close()
        try:
            # Each kind of move is aimed at in turn, a few milliseconds after it begins.
            news = [ours.recv()]
            while news[-1] != ("move", MOVES[turn % len(MOVES)]):
                news.append(ours.recv())
            time.sleep(rng.expovariate(1 / 0.008))
        finally:
            writer.kill()
            writer.join()
        assert writer.exitcode == -signal.SIGKILL
        with ours, suppress(EOFError):
            while True:
                news.append(ours.recv())

        allowed = {current}
        for kind, value in news:
            if kind == "begun":
                allowed.add(value)
            elif kind == "acknowledged":
                allowed = {value}
            elif kind == "snapshot":
                snapshot = value
        killed_in[[value for kind, value in news if kind == "move"][-1]] += 1
        # A reader repairs nothing, so the next writer meets all that the kill left.
        current = history.check(path, engine, allowed, snapshot)
        snapshot = None  # unacknowledged ones may come to push it out
    print(f"\n{engine}: {killed_in.total()} kills, in {dict(killed_in)}")
    assert not stress or set(killed_in) == set(MOVES)
    history.check(path, engine, {current}, read_only=False)
    assert verify(path, engine).whole
    assert len(list((path / "commits").iterdir())) == 1
    folders = {entry.name for entry in path.iterdir() if entry.is_dir()}
    assert folders <= {"commits", "journal", "snapshots"}
