"""Kills builds at seeded moments, and checks that each ends as an unbroken one does."""

import psutil


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
