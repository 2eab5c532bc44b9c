"""Runs first in every Python process of the tests, which `conftest.py` arranges.

PyTorch makes millions of objects that live until the end. Collecting as often as Python does by
default takes a quarter of a short process's time.
"""

import gc

gc.set_threshold(200_000, 20, 100)
