"""`explain`, `export`, the check and the commands. They may use every other layer."""
