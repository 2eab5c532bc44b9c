"""Hugging Face's Trainer and Accelerator on two ranks, beside the stock classes."""

import os
import warnings

import pytest
import ranks
import shiplap
import torch
from replicas import assert_identical
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


def launched(rank, size):
    """What torchrun would have set."""
    local = ranks.device.index or 0 if ranks.device.type == "cuda" else rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    warnings.simplefilter("error", shiplap._support.errors.FallbackWarning)
    warnings.simplefilter("error", shiplap._support.errors.OverlapWarning)


def llama(lora=False):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    settings = transformers.LlamaConfig(
        vocab_size=50, num_attention_heads=2, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(settings)
    if not lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def texts(count):
    ids = (torch.arange(count)[:, None] * 7 + torch.arange(12)) % 50
    return [{"input_ids": row, "labels": row} for row in ids]


def train(kind, folder, lora, resume=None, evaluates_first=False, **options):
    import transformers

    settings = transformers.TrainingArguments(
        folder,
        use_cpu=ranks.device.type == "cpu",
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        max_grad_norm=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **options,
    )
    trainer = kind(llama(lora), settings, train_dataset=texts(32), eval_dataset=texts(4))
    if evaluates_first:
        trainer.evaluate()
        trainer.predict(texts(4))
    trainer.train(resume_from_checkpoint=resume)
    assert_identical(trainer.model.parameters())
    names = "loss", "grad_norm", "eval_loss"
    return trainer, [
        log[name] for log in trainer.state.log_history for name in names if name in log
    ]


def trainers(rank, size, folder, lora, options):
    launched(rank, size)
    import shiplap.huggingface
    import transformers

    _, wanted = train(transformers.Trainer, f"{folder}/stock", lora, **options)
    with shiplap.record() as recording:
        trainer, got = train(
            shiplap.huggingface.Trainer, f"{folder}/ours", lora, evaluates_first=True, **options
        )
    assert isinstance(trainer.model_wrapped, shiplap.DistributedDataParallel)
    assert got == pytest.approx(wanted, rel=2e-2 if "bf16" in options else 1e-3)
    kinds = [event.kind for event in recording.events]
    assert "matmul" in kinds[kinds.index("start") :]
    if "bf16" in options:
        ids = {name: torch.stack([row] * 2).to(ranks.device) for name, row in texts(1)[0].items()}
        assert "xbf16" in shiplap.explain(trainer.model_wrapped, **ids).ir
    else:
        checkpoint = f"{folder}/ours/checkpoint-2"
        _, resumed = train(
            shiplap.huggingface.Trainer, f"{folder}/again", lora, checkpoint, **options
        )
        assert resumed == pytest.approx(got, rel=1e-5)


@pytest.mark.gpu
def test_bf16_and_checkpointing(tmp_path):
    ranks.run(trainers, 2, tmp_path, False, {"bf16": True, "gradient_checkpointing": True})


def test_lora_saving_resuming_and_a_leftover_compile(tmp_path):
    ranks.run(
        trainers, 2, tmp_path, True, {"torch_compile": True, "torch_compile_backend": "eager"}
    )


def train_with_a_vocabulary(rank, size, folder):
    launched(rank, size)
    import shiplap.huggingface
    import transformers

    model, saved = llama(), []
    model.resize_token_embeddings(4100, mean_resizing=False)
    settings = transformers.TrainingArguments(folder, use_cpu=True, max_steps=1, save_strategy="no")
    trainer = shiplap.huggingface.Trainer(model, settings, train_dataset=texts(8))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        trainer.train()
    assert {shape.numel() for shape in saved if 4100 in shape} == {4100 * 32}
    assert not model._forward_hooks


def test_training_keeps_no_logits(tmp_path):
    ranks.run(train_with_a_vocabulary, 1, tmp_path)


def subclass_of(name, folder):
    """A stock subclass of Trainer, and the arguments that follow its model."""
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(50)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )
    options = {"use_cpu": True, "bf16": False, "logging_steps": 1, "disable_tqdm": True}
    options.update(max_steps=2, per_device_train_batch_size=2, learning_rate=0.01)
    options.update(output_dir=folder, save_strategy="no")
    if name == "Seq2SeqTrainer":
        settings = transformers.Seq2SeqTrainingArguments(**options)
        return transformers.Seq2SeqTrainer, {"args": settings, "train_dataset": texts(8)}
    rows = [row["input_ids"][: 12 - n % 5].tolist() for n, row in enumerate(texts(8))]
    columns, more = {"input_ids": rows}, {"args": trl.SFTConfig(**options)}
    if name == "DPOTrainer":
        parts = {"prompt": slice(3), "chosen": slice(3, 6), "rejected": slice(6, None)}
        spell = lambda row: "".join(f"{n} " for n in row)
        columns = {key: [spell(row[part]) for row in rows] for key, part in parts.items()}
        more = {"args": trl.DPOConfig(**options), "ref_model": llama()}
    data = datasets.Dataset.from_dict(columns)
    return getattr(trl, name), {"train_dataset": data, "processing_class": tokenizer, **more}


def train_subclass(rank, size, name, folder):
    launched(rank, size)
    import shiplap.huggingface

    logs = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for mixed_in in (), (shiplap.huggingface.Trainer,):
            stock, arguments = subclass_of(name, folder)
            trainer = type(name, (stock, *mixed_in), {})(llama(), **arguments)
            trainer.train()
            steps = trainer.state.log_history[:2]
            logs.append([log[key] for log in steps for key in ("loss", "grad_norm")])
    assert isinstance(trainer.model_wrapped, shiplap.DistributedDataParallel)
    assert logs[1] == pytest.approx(logs[0], rel=1e-4)
    assert_identical(trainer.model.parameters())
    return [str(w.message) for w in said if w.category.__module__.startswith("shiplap")]


@pytest.mark.parametrize(
    "name",
    [
        "SFTTrainer",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("DPOTrainer", "Seq2SeqTrainer")),
    ],
)
def test_a_subclass_matches_and_warns_at_most_once_for_each_model(name, tmp_path):
    said = sum(ranks.run(train_subclass, 2, name, str(tmp_path)), [])
    assert len(said) == {"SFTTrainer": 1, "DPOTrainer": 2, "Seq2SeqTrainer": 0}[name], said
    assert all("could not capture `" in each and "trl's own code" in each for each in said), said


def accelerators(rank, size):
    launched(rank, size)
    if size == 1:
        del os.environ["LOCAL_RANK"]
    import accelerate
    import shiplap.huggingface

    weights = []
    for kind in accelerate.Accelerator, shiplap.huggingface.Accelerator:
        torch.manual_seed(0)
        accelerator = kind(cpu=True, gradient_accumulation_steps=2)
        plain = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        model, optimizer = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), 0.1))
        for x in torch.randn(4, size, 5, 6)[:, rank]:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        weights.append(accelerator.unwrap_model(model).state_dict())
    assert isinstance(model, shiplap.DistributedDataParallel) == (size > 1)
    with shiplap.record() as recording:
        model(x)
    assert recording.events
    torch.testing.assert_close(*weights)
    assert_identical(model.parameters())


@pytest.mark.parametrize("size", [1, 2])
def test_the_accelerator(size):
    ranks.run(accelerators, size)


def tensor_parallel(rank, size):
    launched(rank, size)
    import accelerate
    import shiplap.huggingface

    mesh = init_device_mesh(ranks.device.type, (size,))
    model = parallelize_module(torch.nn.Linear(4, 4, device=ranks.device), mesh, ColwiseParallel())
    before, accelerator = (
        model.weight.full_tensor(),
        shiplap.huggingface.Accelerator(cpu=ranks.device.type == "cpu"),
    )
    with pytest.raises(ValueError, match="'weight' is sharded over ranks 0 and 1"):
        accelerator.prepare(model)
    accelerator.state.parallelism_config = accelerate.ParallelismConfig(tp_size=size)
    with pytest.raises(NotImplementedError, match="parallelism_config.*tp"):
        accelerator.prepare_model(model)
    assert torch.equal(model.weight.full_tensor(), before)
    assert_identical([model.weight.full_tensor()])


@pytest.mark.gpu
def test_the_accelerator_refuses_tensor_parallelism():
    ranks.run(tensor_parallel, 2)
