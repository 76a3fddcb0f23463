"""One rank of a Hugging Face Trainer run that uses the manual's own lines, then resumes it."""

import json
import re
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

import tokenstream as ts

folder = Path(sys.argv[1])
manual = (Path(__file__).parents[2] / "docs/finetuning.md").read_text()
names = {"ts": ts}
exec(next(b for b in re.findall(r"```python\n(.*?)```", manual, re.S) if "class " in b), names)


def train(name, checkpoint=None):
    arguments = TrainingArguments(
        str(folder / name),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        save_steps=1,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, num_hidden_layers=1, **size))
    rows = []
    model.register_forward_pre_hook(
        lambda module, args, kwargs: rows.append(kwargs["input_ids"].tolist()), with_kwargs=True
    )
    ts.tokenize(folder / "chats.jsonl", folder / "shards", tokenizer="bytes")
    data = ts.PackedDataset(folder / "shards", seq_len=32, batch_size=arguments.train_batch_size)
    trainer = names["StreamTrainer"](model=model, args=arguments, train_dataset=data)
    trainer.train(checkpoint and str(folder / f"whole/checkpoint-{checkpoint}"))
    result = {"rows": rows, "weights": model.lm_head.weight.tolist()}
    (folder / f"{name}-{arguments.process_index}.json").write_text(json.dumps(result))
    torch.distributed.barrier()


train("whole")
for step in sys.argv[2:]:
    train(f"from{step}", step)
torch.distributed.destroy_process_group()
