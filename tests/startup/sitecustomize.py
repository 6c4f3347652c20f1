"""Runs first in each process that a test starts: walking the hosts' objects takes it 2 seconds."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
