"""`shiplap.DistributedDataParallel`, and how it drives each of autograd's backward passes."""
