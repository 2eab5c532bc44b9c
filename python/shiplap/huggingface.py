"""Hugging Face's `Accelerator` and `Trainer`, with Shiplap in place of DDP and `torch.compile`."""

from __future__ import annotations

import contextlib
from typing import Any

import accelerate
import transformers
from accelerate import DistributedType
from torch import nn

from ._compile import api
from ._ddp.wrapper import DistributedDataParallel

__all__ = ["Accelerator", "Trainer"]

_DATA_PARALLEL = DistributedType.MULTI_CPU, DistributedType.MULTI_GPU
# The mark with which Accelerate keeps from preparing a model twice.
_PREPARED = "_is_accelerate_prepared"


class Accelerator(accelerate.Accelerator):
    """`prepare` compiles a model, and on several processes wraps it for data parallelism."""

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if self.distributed_type not in (DistributedType.NO, *_DATA_PARALLEL):
            raise NotImplementedError(
                f"Shiplap's Accelerator does not support {self.distributed_type.value}"
            )
        if isinstance(model, DistributedDataParallel):
            return model
        config = self.parallelism_config
        if config and not evaluation_mode and config.total_size != config.dp_replicate_size:
            raise NotImplementedError(
                "Shiplap's Accelerator does not support a parallelism_config with the axes "
                f"{config.active_mesh_dims}, only dp_replicate. For tensor parallelism, shard the "
                "model and give it to shiplap.compile or shiplap.DistributedDataParallel yourself"
            )
        # This places the model and puts autocast around its forward, but wraps it in nothing.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        model = accelerate.utils.extract_model_from_parallel(model, keep_torch_compile=False)
        learns = not evaluation_mode and any(p.requires_grad for p in model.parameters())
        if not (learns and self.distributed_type in _DATA_PARALLEL):
            return api.compile(model)
        options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        devices = None if self.device.type == "cpu" else [self.device]
        wrapper = DistributedDataParallel(model, devices, **options)
        if self.ddp_handler:
            self.ddp_handler.register_comm_hook(wrapper)
        setattr(wrapper, _PREPARED, True)
        return wrapper


class _OnlyTheLoss:
    """A forward hook. The logits that a graph does not return need never be whole."""

    is_on = False

    def __call__(self, module: nn.Module, args: Any, outputs: Any) -> Any:
        if self.is_on and isinstance(outputs, dict) and "loss" in outputs:
            return {"loss": outputs["loss"]}
        return outputs[:1] if self.is_on and isinstance(outputs, tuple) else outputs


class Trainer(transformers.Trainer):
    """Its accelerator is Shiplap's."""

    _hooks: contextlib.ExitStack | None = None  # while it trains
    _only_the_loss: _OnlyTheLoss | None = None

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.n_gpu > 1:
            raise NotImplementedError(
                "Shiplap's Trainer takes one GPU for each process, and no nn.DataParallel: "
                "start it with torchrun, or set CUDA_VISIBLE_DEVICES"
            )
        super().create_accelerator_and_postprocess()
        # The stock method names the class itself, and the subclass adds no state.
        self.accelerator.__class__ = Accelerator

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # An evaluation leaves a compiled model here, which training would take for the wrapper.
        if not isinstance(self.model_wrapped, DistributedDataParallel):
            self.model_wrapped = self.model  # type: ignore[assignment]
        try:
            with contextlib.ExitStack() as self._hooks:
                return super().train(*args, **kwargs)
        finally:
            self._hooks = self._only_the_loss = None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        compute: Any = super().compute_loss
        # Another class's method may read the logits.
        is_stock = compute.__func__ is transformers.Trainer.compute_loss
        reads_logits = return_outputs or self.label_smoother or self.compute_loss_func
        if reads_logits or not (is_stock and self._hooks):
            return compute(model, inputs, return_outputs, *args, **kwargs)
        if not self._only_the_loss:
            self._only_the_loss = _OnlyTheLoss()
            plain = model.module if isinstance(model, DistributedDataParallel) else model
            self._hooks.enter_context(plain.register_forward_hook(self._only_the_loss))
        self._only_the_loss.is_on = True
        try:
            return compute(model, inputs, return_outputs, *args, **kwargs)
        finally:
            self._only_the_loss.is_on = False
