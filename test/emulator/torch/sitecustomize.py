"""Python imports this as it starts, since `scripts/on-emulator` puts this folder on its path."""

import importlib.machinery
import os
import sys

import emulated_torch

sys.meta_path.insert(0, emulated_torch.Finder())

# This file hides the installation's own, if there is one.
_folder = os.path.dirname(__file__)
_hidden = importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if p != _folder])
if _hidden:
    exec(_hidden.loader.get_code(__name__), {"__name__": __name__, "__file__": _hidden.origin})
