"""What `python -m shiplap.check` runs. The bundle for GPU machines runs it too."""
