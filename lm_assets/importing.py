"""Lets one thread at a time import a library that is loaded only when it is needed.

Source files are built in threads. A thread that enters a package while another is importing it can get a
half-made module: transformers replaces its own module object, and jsonschema and datasets import in circles.
"""

import os
import threading

IMPORT_LOCK = threading.RLock()
"""Hold it only around an import, or a library's call that imports.

Taking another lock under it can deadlock, and in Python 3.11 every `cached_property` takes one.
"""

# Users' code may fork, and the child would have no thread to release it.
os.register_at_fork(
    before=IMPORT_LOCK.acquire, after_in_parent=IMPORT_LOCK.release, after_in_child=IMPORT_LOCK.release
)
