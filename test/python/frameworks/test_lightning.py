"""Lightning on two ranks, beside its stock strategy."""

import os
import subprocess
import sys
import warnings

import pytest
import ranks
import torch
from replicas import assert_identical
from torch import nn

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 6))


def make_module(is_manual):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(), mlp()
            self.automatic_optimization = not is_manual
            self.losses = []

        def loss(self, x):
            return (self.second(self.first(x)).float() - x).square().mean()

        def training_step(self, x, index):
            if not is_manual:
                loss = self.loss(x)
                self.log("loss", loss, prog_bar=True, sync_dist=True)
                return loss
            first, second = self.optimizers()
            self.toggle_optimizer(first)
            loss = self.loss(x)
            self.manual_backward(loss)
            first.step()
            first.zero_grad()
            self.untoggle_optimizer(first)
            self.toggle_optimizer(second)
            self.manual_backward(self.loss(2 * x))
            self.clip_gradients(second, 0.5, "norm")
            second.step()
            second.zero_grad()
            self.untoggle_optimizer(second)
            self.log_dict({"loss": loss})

        def validation_step(self, x, index):
            self.log("validation", self.loss(x), sync_dist=True)

        def on_train_batch_end(self, *_):
            self.losses.append(self.trainer.callback_metrics["loss"].item())

        def configure_optimizers(self):
            parts = (self.first, self.second) if is_manual else (self,)
            return [torch.optim.SGD(part.parameters(), 0.3, momentum=0.5) for part in parts]

    torch.manual_seed(0)
    return Module()


def fit(strategy, is_manual, folder, resume=None, epochs=2, **options):
    import lightning

    module = make_module(is_manual)
    loader = torch.utils.data.DataLoader(torch.randn(32, 6), batch_size=4)
    where = {"accelerator": ranks.device.type, "devices": 2, "default_root_dir": folder}
    trainer = lightning.Trainer(strategy=strategy, max_epochs=epochs, **where, **QUIET, **options)
    if strategy == "shiplap":
        trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader, loader, ckpt_path=resume)
    assert_identical(p.to(ranks.device) for p in module.parameters())
    return trainer, [*module.losses, trainer.callback_metrics["validation"].item()]


def stock_strategy():
    from lightning.pytorch.strategies import DDPStrategy

    class Ordered(DDPStrategy):
        def _setup_model(self, model):
            """It broadcasts the model on a side stream, which nothing waits for."""
            if ranks.device.type == "cuda":
                torch.cuda.synchronize()
            wrapper = super()._setup_model(model)
            if ranks.device.type == "cuda":
                torch.cuda.synchronize()
            return wrapper

    return Ordered(find_unused_parameters=True)


def launched(rank, size):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GROUP_RANK="0")
    os.environ.update(LOCAL_WORLD_SIZE=str(size), TORCHELASTIC_RUN_ID="test", SHIPLAP_STRICT="1")


def strategies(rank, size, folder, is_manual, options):
    launched(rank, size)
    import shiplap.lightning

    warnings.simplefilter("error", shiplap._support.errors.OverlapWarning)
    _, wanted = fit(stock_strategy(), is_manual, f"{folder}/stock", **options)
    with shiplap.record() as recording:
        trainer, got = fit("shiplap", is_manual, f"{folder}/ours", **options)
    assert got == pytest.approx(wanted, rel=2e-2 if "precision" in options else 1e-4)
    assert {"matmul", "start"} <= {event.kind for event in recording.events}
    if is_manual:
        return
    compiles, saved = shiplap.stats().compiles, trainer.checkpoint_callback.best_model_path
    _, resumed = fit(shiplap.lightning.DDPStrategy(), False, f"{folder}/ours", saved, 3, **options)
    assert len(resumed) == 5 and resumed[-1] < got[-1] and shiplap.stats().compiles == compiles


@pytest.mark.gpu
def test_bf16_accumulation_clipping_and_resuming(tmp_path):
    options = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    ranks.run(strategies, 2, tmp_path, False, options)


def test_manual_optimisation(tmp_path):
    ranks.run(strategies, 2, tmp_path, True, {})


def test_importing_shiplap_imports_no_framework():
    names = {"lightning", "transformers", "accelerate"}
    code = f"import shiplap, sys; assert not {names} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def warming_up(rank, size, folder):
    launched(rank, size)
    import lightning
    import shiplap.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, x, index):
            weight = min(1.0, (self.global_step + 1) / 100) + self.current_epoch
            return nn.functional.dropout(self.layers(x), 1e-9 * weight).square().mean() * weight

        def on_train_batch_end(self, *_):
            compiles.append(shiplap.stats().compiles)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    modules = []
    for strategy in (stock_strategy(), "shiplap"):
        torch.manual_seed(0)
        compiles, module = [], Module()
        loader = torch.utils.data.DataLoader(torch.randn(160, 6), batch_size=4)
        where = {"accelerator": "cpu", "devices": 2, "default_root_dir": folder}
        lightning.Trainer(strategy=strategy, max_epochs=1, **where, **QUIET).fit(module, loader)
        modules.append(list(module.parameters()))
    assert len(compiles) == 20 and compiles[3] == compiles[-1]
    torch.testing.assert_close(*modules)
    assert_identical(module.parameters())


def test_global_step_takes_few_compiles(tmp_path):
    ranks.run(warming_up, 2, tmp_path)
