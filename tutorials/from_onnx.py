"""Quantize an ONNX model with ONNX Runtime, compile it, and check it layer by layer. Needs onnxruntime."""

import logging
import tempfile
import warnings
from pathlib import Path

import torch
from onnxruntime import quantization
from torch import nn

import bridge

warnings.simplefilter(
    "ignore", DeprecationWarning
)  # PyTorch is retiring the exporter that needs no onnxscript.
logging.disable(logging.WARNING)  # The quantizer's advice is for larger models.
torch.manual_seed(0)
network = nn.Sequential(
    nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 15 * 15, 10)
)
images = torch.randn(8, 3, 32, 32)


class Calibration(quantization.CalibrationDataReader):
    batches = iter([{"image": images.numpy()}])

    def get_next(self):
        return next(self.batches, None)


with tempfile.TemporaryDirectory() as folder:
    plain, quantized = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
    any_batch = {"image": {0: "batch"}}
    torch.onnx.export(network, (images,), plain, input_names=["image"], dynamic_axes=any_batch, dynamo=False)
    quantization.quantize_static(plain, quantized, Calibration(), per_channel=True)

    # The file leaves the batch size open, and a compiled model has static shapes.
    mod = bridge.from_onnx_quantized(quantized, input_shapes={"image": (8, 3, 32, 32)})
    compiled = bridge.compile(mod)
    print("classes:", compiled(image=images).argmax(1).tolist())

    result = bridge.compare(quantized, {"image": images})
    print(result)
    assert result.ok
