"""Write the artifact and the vocabulary that sentiment.c reads. Needs the `pretrained` extra."""

import warnings
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch is retiring torch.ao.

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

torch.set_grad_enabled(False)
model = torch.ao.quantization.quantize_dynamic(AutoModelForSequenceClassification.from_pretrained(NAME))
tokenizer = AutoTokenizer.from_pretrained(NAME)
example = tokenizer(
    "Dull.", padding="max_length", max_length=64, return_token_type_ids=False, return_tensors="pt"
)

# Each machine takes the better of the two that it can run.
targets = ["llvm -mcpu=haswell", "llvm -mcpu=cascadelake"]
bridge.compile(bridge.from_pytorch_quantized(model, dict(example)), targets).save("sentiment.tar")

tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
Path("vocabulary.txt").write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
