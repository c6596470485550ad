"""The script that a local worker runs. It watches its parent from before the slow imports on."""

import os
import select
import shutil
import signal
import sys
import threading
import traceback

_POLL_SECONDS = 0.5


def _is_orphan(parent: int, seconds: float) -> bool:
    # Standard input closes with the parent, unless a fork of the parent still holds it.
    return bool(select.select([0], [], [], seconds)[0]) or os.getppid() != parent


def _end_with(parent: int, folder: str) -> None:
    while not _is_orphan(parent, _POLL_SECONDS):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    parent, folder, rank = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook interrupts the children of its kernel too
    os.dup2(2, 1)  # standard output carries the leader's results
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    succeeded = False
    try:
        from outrider.distributed.launcher import work

        succeeded = work(folder, rank)
    except BaseException:
        traceback.print_exc()
    if succeeded and _is_orphan(parent, _POLL_SECONDS):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0 if succeeded else 1)  # threads may still wait inside gloo


if __name__ == "__main__":
    main()
