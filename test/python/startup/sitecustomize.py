"""Runs first in every Python process of the tests, which `conftest.py` arranges.

PyTorch makes millions of objects that live until the end. Collecting as often as Python does by
default takes half of a short process's time.
"""

import atexit
import gc

gc.set_threshold(200_000, 20, 100)
atexit.register(gc.freeze)
