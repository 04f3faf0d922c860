"""Serve embeddings for texts of any length from one artifact. Needs the `pretrained` extra."""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import bridge

warnings.filterwarnings("ignore", ".*deprecated")  # PyTorch is retiring torch.ao.

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PASSAGES = [
    "Sourdough rises because wild yeast and bacteria ferment the flour.",
    "A flat tyre is quick to mend: lever off one side, pull out the tube, find the hole in a bowl of water, "
    "roughen the rubber, and press on a patch. Feel round the inside for the thorn before you put it all back.",
    "The night train leaves at ten.",
]
QUERIES = ["bread", "How do I fix a puncture on my bicycle?", "When is the last departure?"]


class Embedder(torch.nn.Module):
    """The mean of the tokens' states, scaled to length 1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1), dim=1)


tokenizer = AutoTokenizer.from_pretrained(NAME)


def tokens(texts: list[str]) -> dict[str, np.ndarray]:
    """A batch is as long as its own longest text."""
    return dict(
        tokenizer(texts, padding=True, truncation=True, return_token_type_ids=False, return_tensors="np")
    )


# Compile once. The example gives the dtypes, and may be of any size.
quantized = torch.ao.quantization.quantize_dynamic(Embedder().eval())
axes = {0: Dim("batch"), 1: Dim("tokens", max=512)}
mod = bridge.from_pytorch_quantized(quantized, tokens(QUERIES), dynamic_shapes=(axes, axes))

# A server needs only the file, NumPy and the tokenizer.
with tempfile.TemporaryDirectory() as folder:
    bridge.compile(mod).save(Path(folder, "embedder.tar"))
    embed = bridge.load(Path(folder, "embedder.tar"))
print(embed)

index = embed(**tokens(PASSAGES))
for query, answer in zip(QUERIES, PASSAGES, strict=True):
    batch, start = tokens([query]), time.perf_counter()
    [vector] = embed(**batch)
    elapsed, best = time.perf_counter() - start, PASSAGES[np.argmax(index @ vector)]
    print(f"{batch['input_ids'].size:3} tokens, {elapsed * 1000:.2f} ms: {query!r} finds {best[:32]!r}")

    with torch.no_grad():
        [expected] = quantized(**{name: torch.from_numpy(array) for name, array in batch.items()})
    assert best == answer and vector @ expected.numpy() > 0.95
