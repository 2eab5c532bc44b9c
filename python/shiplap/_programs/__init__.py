"""From a lowered graph to a module that is compiled, checked and ready to run."""
