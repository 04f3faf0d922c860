"""Run a torchao model through `torch.compile`. It needs `pip install torchao`."""

import logging
import sys

import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_


class Ranker(nn.Module):
    """Scores its rows, and returns those that pass. How many do is known only when it runs."""

    def __init__(self):
        super().__init__()
        self.scorer = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))

    def forward(self, rows):
        scores = self.scorer(rows).softmax(-1)
        return scores, rows[scores[:, 0] > 1 / 8]


torch.manual_seed(0)
model = Ranker().eval()
quantize_(model, Int8DynamicActivationInt8WeightConfig())

# The log says what was compiled, and what stayed in PyTorch.
log = logging.getLogger("bridge.dynamo")
log.setLevel(logging.DEBUG)
log.addHandler(logging.StreamHandler(sys.stdout))

# With `dynamic`, the number of rows is an open axis from the first call on.
fast = torch.compile(model, backend="tvm_qnn", dynamic=True, fullgraph=True)


def check(count):
    rows = torch.randn(count, 64)
    with torch.no_grad():
        (scores, passed), (expected, _) = fast(rows), model(rows)
    print(
        f"{len(passed)} of {count} rows pass; the scores are within {(scores - expected).abs().max():.0e} of torchao's"
    )
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


for count in (10, 50, 300):
    check(count)

print("A weight changes.")
with torch.no_grad():
    model.scorer[2].bias[0] += 0.1
check(300)
