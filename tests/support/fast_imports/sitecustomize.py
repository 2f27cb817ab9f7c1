"""Turns off garbage collection, which is about a third of the time of a process that mostly imports torch."""

import atexit
import gc

gc.disable()
atexit.register(gc.freeze)  # Python collects as it exits even when the collector is off
