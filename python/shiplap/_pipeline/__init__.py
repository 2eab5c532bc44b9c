"""Differentiable transfers between pipeline stages.

`ops` makes them PyTorch ops and `lowering` makes those `lap` ops. Both go through a `link`, which
pairs each gradient with its tensor, over a `connection`, which keeps transfers in the background.
Tensors on a GPU take an `nccl_channel`, during a `standstill` of both programs.
"""
