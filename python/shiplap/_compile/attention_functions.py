"""`shiplap.flex_attention` and `shiplap.scaled_dot_product_attention`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention.bias import CausalBias
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, noop_mask

from .._torch import core, dtensor, dynamo, frames
from . import shortcuts
from .attention import block_masks, flex, mods, plain, sdpa
from .backend import Backend
from .changing_numbers import tracing_context
from .fallbacks import Announcer
from .symbolic_sizes import symbolic

_map_lists = torch.compiler.allow_in_graph(flex.map_lists)
_fused_sdpa = torch.compiler.allow_in_graph(sdpa.fused)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """PyTorch's `flex_attention`, with dropout, and with a backward pass on CPUs too.

    It compiles itself on first use. `kernel_options` tune Inductor's kernels, and are ignored.
    """
    if return_lse and return_aux is not None:
        raise ValueError("give return_lse or return_aux, not both")
    q, k, v, mesh = _in_context(*sdpa.autocast(query, key, value))
    flex.check(q, k, v, block_mask, enable_gqa, dropout_p)
    score_mod = unchanged if score_mod is None else score_mod
    mask_mod = noop_mask if block_mask is None else block_mask.mask_mod
    wanted = (return_aux.lse, return_aux.max_scores) if return_aux else (return_lse, False)
    results: Any
    if torch.compiler.is_dynamo_compiling() and dynamo.traces_for_shiplap():
        block_map, sizes = None, (1, 1)
        has_blocks = block_mask is not None and flex.has_blocks(block_mask)
        if (
            block_mask is not None
            and has_blocks
            and not block_masks.follows_from_function(block_mask)
        ):
            sizes = block_mask.BLOCK_SIZE
            block_map = _map_lists(flex.lists_of(block_mask), k.shape[2], sizes[1])
        results = lift(q, k, v, block_map, score_mod, mask_mod, sizes, scale, dropout_p, wanted)
    else:
        results = _run_flex(q, k, v, block_mask, score_mod, mask_mod, scale, dropout_p, wanted)
    if mesh is not None:
        results = tuple([None if x is None else x.to_local() for x in results])
    if return_aux is not None:
        return results[0], AuxOutput(lse=results[1], max_scores=results[2])
    return results[:2] if return_lse else results[0]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's `scaled_dot_product_attention`, always fused. It compiles itself on first use."""
    lower_right = False
    query, key, value, mesh = _in_context(query, key, value)
    if isinstance(attn_mask, CausalBias):
        lower_right = sdpa.is_lower_right(attn_mask, query, key, is_causal)
        attn_mask, is_causal = None, not lower_right
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, lower_right
    if torch.compiler.is_dynamo_compiling() and dynamo.traces_for_shiplap():
        output = _fused_sdpa(*arguments)
    else:
        output = _run_sdpa(*arguments)
    return output if mesh is None else output.to_local()


def _in_context(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Inside PyTorch's `context_parallel`, plain tensors are this rank's tokens. They become
    DTensors, as for its own SDPA, and the mesh is given too."""
    mesh = dtensor.context_mesh
    if mesh is None or isinstance(q, DTensor):
        return q, k, v, None
    q, k, v = [DTensor.from_local(x, mesh, [Shard(2)], run_check=False) for x in (q, k, v)]
    return q, k, v, mesh


def unchanged(score: Tensor, *_: Tensor) -> Tensor:
    return score


def lift(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor | None,
    score_mod: Any,
    mask_mod: Any,
    sizes: tuple[int, int],
    scale: float | None,
    dropout: float,
    wanted: tuple[bool, bool],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if torch.compiler.is_dynamo_compiling():
        # Dynamo makes the functions' arguments like the first operand. So that is a plain tensor,
        # and needs a gradient if the score does: otherwise a custom backward would be dropped.
        model = q if q.requires_grad else k
        if isinstance(model, DTensor):
            model = model.to_local()
        blocks = block_map, sizes[0], sizes[1], dropout, q, mask_mod
        output, lse, row_max = flex.LIFT(model, k, v, score_mod, blocks, scale, {})
    else:
        sdpa.check_context_parallel(is_compiled=False, is_sharded=True)
        options = block_map, sizes, scale, dropout
        output, lse, row_max = plain.flex((q, k, v), score_mod, mask_mod, *options)
    return output, lse if wanted[0] else None, row_max if wanted[1] else None


def _call_sdpa(*arguments: Any) -> Tensor:
    return _fused_sdpa(*arguments)


@functools.lru_cache(maxsize=1024)
def _compiled(function: Callable[..., Any], *kind: Any) -> Callable[..., Any]:
    """Each kind of call has graphs of its own, so that no call is checked against many."""
    gate = lambda *_: tracing_context(symbolic_integers=True)
    backend: Callable[..., Any] = Backend(Announcer(strict=True))
    if function is _call_sdpa:  # It runs no code of the user's.
        backend = shortcuts.observed(backend)
    return frames.capture(function, backend, gate, whole=True)


def _kind_of(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Without the values of the rate and the scale, which become inputs once they change."""
    return dtensor.is_head_tail(), *[bool(x) if type(x) is float else x for x in options]


def _describe(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple([None if x is None else (x.shape, x.dtype, x.device) for x in tensors])


# For calls that have run before, which need no check and no marks on their sizes.
_KNOWN: dict[tuple[Any, ...], Callable[..., Any]] = {}
_MOST_KNOWN = 4096
_NUMBERS = frozenset([bool, int, float, type(None)])  # Unlike a tensor, these cannot change.


def _first_run(key: tuple[Any, ...], run: Callable[..., Any], *arguments: Any) -> Any:
    with symbolic(arguments[:4]):
        results = run(*arguments)
    if len(_KNOWN) >= _MOST_KNOWN:
        _KNOWN.clear()
    _KNOWN[key] = run
    return results


@torch.compiler.disable
def _run_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    q, k, v = sdpa.autocast(q, k, v)
    sdpa.check_context_parallel(True, isinstance(q, DTensor), mask)
    if q.is_nested or k.is_nested or not _NUMBERS.issuperset(map(type, options)):
        return _trace_sdpa(q, k, v, mask, *options)
    tensors: tuple[Tensor, ...] = (q, k, v) if mask is None else (q, k, v, mask)
    same = q is k, q is v, k is v, mask is q, mask is k, mask is v
    if True in same:
        tensors = tuple({id(x): x for x in tensors}.values())
    key = q.shape, k.shape, mask is None, same, options, torch.is_grad_enabled()
    if (output := shortcuts.take(key, tensors)) is not None:
        return output
    return shortcuts.learn(key, tensors, lambda: _trace_sdpa(q, k, v, mask, *options))


def _trace_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    sdpa.check_dropout(options[0])
    kind = _kind_of(options)
    key = _describe(q, k, v, mask), kind, torch.is_grad_enabled(), q.requires_grad
    if run := _KNOWN.get(key):
        return run(q, k, v, mask, *options)
    sdpa.check(q, k, v, mask, options[0], options[3])
    masking = None if mask is None else (mask.dtype, mask.dim())
    run = _compiled(_call_sdpa, q.dtype, q.dim(), q.shape[-1], v.shape[-1], masking, *kind)
    return _first_run(key, run, q, k, v, mask, *options)


@torch.compiler.disable
def _run_flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask | None,
    score_mod: Any,
    mask_mod: Any,
    *rest: Any,
) -> Any:
    block_map, sizes = None, (1, 1)
    if mask is not None and flex.has_blocks(mask):
        block_map, sizes = _block_map(mask), (mask.BLOCK_SIZE[0], mask.BLOCK_SIZE[1])
    kind = mods.code_of(score_mod), mods.code_of(mask_mod), sizes, *_kind_of(rest)
    arguments = q, k, v, block_map, score_mod, mask_mod, sizes, *rest
    learning = torch.is_grad_enabled(), q.requires_grad, k.requires_grad
    key = _describe(q, k, v, block_map), kind, learning
    if run := _KNOWN.get(key):
        return run(*arguments)
    run = _compiled(lift, q.dtype, q.shape[1], q.shape[3], v.shape[3], *kind)
    return _first_run(key, run, *arguments)


_BLOCK_MAPS: weakref.WeakKeyDictionary[BlockMask, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def _block_map(mask: BlockMask) -> Tensor:
    lists = flex.lists_of(mask)
    state = [(id(part), core.version_of(part)) for part in lists if part is not None]
    if mask not in _BLOCK_MAPS or _BLOCK_MAPS[mask][0] != state:
        with torch.inference_mode(False):
            marks = flex.map_lists(lists, mask.seq_lengths[1], mask.BLOCK_SIZE[1])
            # With a spare row no size is 1, which would take a compile of its own.
            _BLOCK_MAPS[mask] = state, lists, torch.nn.functional.pad(marks, (0, 0, 0, 1))
    return _BLOCK_MAPS[mask][2]
