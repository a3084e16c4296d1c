"""Tunes a language model with LoRA, and trains its large tables where they lie, on SSD.

    python examples/tune_language_model.py MODEL FILE FOLDER

MODEL is a checkpoint with a tokenizer, on the hub or in a folder, and FILE is any text. FOLDER gets
the store, the Trainer's checkpoints and the tuned model. Running it again resumes.
"""

import argparse
import resource
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import ssdtable
from ssdtable.optim import RowwiseAdagrad
from ssdtable.transformers import Trainer, from_pretrained, save_pretrained

LENGTH, BATCH_SIZE = 64, 4


def tune(name: str, text: str, folder: Path, steps: int, min_bytes: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(text).input_ids)
    if len(ids) < LENGTH:
        sys.exit(f"The text has {len(ids)} tokens; it takes at least {LENGTH}")
    sequences = [{"input_ids": each, "labels": each} for each in ids.unfold(0, LENGTH, LENGTH)]

    model = from_pretrained(
        name,
        folder / "store",
        model_class=AutoModelForCausalLM,
        min_bytes=min_bytes,
        optimizer=RowwiseAdagrad(lr=0.02),
    )
    with ssdtable.store_of(model) as store:
        for table in store.tables.values():
            print(f"{table.name} stays on disk: {table.rows:,} rows of {table.dim}")
        model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
        arguments = TrainingArguments(
            folder / "checkpoints",
            max_steps=steps,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=1e-3,
            save_steps=50,
            save_total_limit=2,
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=sequences)
        result = trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
        save_pretrained(model.merge_and_unload(), folder / "model")
        tokenizer.save_pretrained(folder / "model")
        changed = sum(len(some) for table in store.tables for some, _ in store.scan(table))

    tokens_a_second = result.metrics["train_samples_per_second"] * LENGTH
    print(f"Loss {result.training_loss:.3f}; {tokens_a_second:,.0f} tokens/s")
    print(f"The store holds {changed:,} changed rows; transformers can load {folder / 'model'}")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="on an SSD")
    parser.add_argument("--steps", type=int, default=200, help="in all, with those of earlier runs")
    parser.add_argument("--min-bytes", default="1GiB", help="smaller tables go into memory")
    given = parser.parse_args()
    text = given.file.read_text(errors="replace")
    tune(given.model, text, given.folder, given.steps, given.min_bytes)


if __name__ == "__main__":
    try:
        main()
    except (ssdtable.Error, OSError) as error:
        sys.exit(str(error))
