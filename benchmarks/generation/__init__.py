"""Time a language model's prompt and steps beside llama.cpp: `python -m benchmarks.generation`."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
