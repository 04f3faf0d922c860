"""Time the workloads against PyTorch, ONNX Runtime and OpenVINO: `python -m benchmarks`."""
