"""Quantize a Linear layer that takes a 3-D input, compile it, check it against PyTorch and time both."""

import statistics
import time
import warnings

import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

import bridge

warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")  # PyTorch is retiring torch.ao.
torch.manual_seed(0)
torch.set_grad_enabled(False)
x = torch.randn(1, 900, 256)

observed = prepare_fx(nn.Sequential(nn.Linear(256, 256)).eval(), get_default_qconfig_mapping(), (x,))
observed(x)
model = convert_fx(observed)

mod = bridge.from_pytorch_quantized(model, x)
compiled = bridge.compile(mod)

ours, theirs = compiled(x), model(x)
steps = ((ours - theirs).abs() / model.get_submodule("0").scale).round()
identical = (steps == 0).float().mean()
print(
    f"{identical:.3%} of outputs are identical to PyTorch's; the largest difference is {steps.max():.0f} steps"
)
assert identical >= 0.999 and steps.max() <= 1


def median_ms(function):
    time.sleep(0.5)  # The other runtime's threads spin for a while after its last call.
    durations = []
    for _ in range(1000):
        start = time.perf_counter()
        function(x)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations) * 1000


print(f"PyTorch int8: {median_ms(model):.3f} ms")
print(f"compiled:     {median_ms(compiled):.3f} ms")
