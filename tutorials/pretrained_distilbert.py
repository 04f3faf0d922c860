"""Compile DistilBERT, unedited, after `quantize_dynamic` and after PT2E. Needs the `pretrained` extra."""

import warnings

import torch
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch is retiring torch.ao.

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A warm, funny film that earns its ending.",
    "Dull.",
    "I wanted my two hours back.",
    "What a joy!",
]

torch.set_grad_enabled(False)
model, tokenizer = (
    AutoModelForSequenceClassification.from_pretrained(NAME),
    AutoTokenizer.from_pretrained(NAME),
)
# Every sentence is padded to one length. embeddings.py leaves the length open.
options = {"padding": "max_length", "max_length": 128, "return_token_type_ids": False, "return_tensors": "pt"}
batches = [dict(tokenizer(sentence, **options)) for sentence in SENTENCES]


def by_pt2e():
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=True)
    exported = torch.export.export(model, (), batches[0]).module()
    observed = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    observed(**batches[0])
    return convert_pt2e(observed)


for flow, quantized in (
    ("quantize_dynamic", torch.ao.quantization.quantize_dynamic(model)),
    ("PT2E", by_pt2e()),
):
    compiled = bridge.compile(bridge.from_pytorch_quantized(quantized, batches[0]))
    print(flow)
    for sentence, batch in zip(SENTENCES, batches, strict=True):
        label = int(compiled(**batch)["logits"].argmax())
        print(f"  {model.config.id2label[label]:8}  {sentence}")
        assert label == quantized(**batch).logits.argmax()
