"""Differentiable transfers between pipeline stages.

`ops` makes them PyTorch ops and `lowering` makes those `lap` ops. Both go through a `link`, which
pairs each gradient with its tensor, over a `wire`, which keeps the transfers in the background.
Tensors on a GPU take the wire's `lane`, during a `standstill` of both programs.
"""
