"""Quantize an ONNX model with ONNX Runtime, compile it, and check it layer by layer. Needs onnxruntime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

import bridge

# A small float model with random weights. Use onnx.load for your own.
network = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 17]>
    network (float[batch, 3, 32, 32] image) => (float[batch, 10] scores) {
        [conv] features = Conv(image, filters)
        [relu] positive = Relu(features)
        [pool] pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(positive)
        [flatten] flat = Flatten(pooled)
        [head] scores = MatMul(flat, weights)
    }
""")
rng = np.random.default_rng(0)
for name, shape in {"filters": (16, 3, 3, 3), "weights": (16 * 15 * 15, 10)}.items():
    network.graph.initializer.append(
        onnx.numpy_helper.from_array(rng.standard_normal(shape, "float32"), name)
    )
images = rng.standard_normal((8, 3, 32, 32), "float32")


class Calibration(quantization.CalibrationDataReader):
    batches = iter([{"image": images}])

    def get_next(self):
        return next(self.batches, None)


with tempfile.TemporaryDirectory() as folder:
    quantized = Path(folder, "int8.onnx")
    quantization.quantize_static(network, quantized, Calibration(), per_channel=True)

    # The file leaves the batch size open, and so does the compiled model.
    mod = bridge.from_onnx_quantized(quantized)
    compiled = bridge.compile(mod)
    print("classes:", compiled(image=images).argmax(1))

    result = bridge.compare(quantized, {"image": images})
    print(result)
    assert result.ok
