"""Kills builds at seeded moments, and checks that each ends as an unbroken one does.

Each process waits before it changes a file or takes an optimizer step, so a kill can land within a save or a
publication. It hits the command alone, or all of its processes. A rerun is killed too, up to seven times in a
row, and the last goes to the end. A teacher must not be asked again for an answer that was kept. The files
must then be equal bit for bit, apart from times, memory and the model card.
"""

import psutil


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
