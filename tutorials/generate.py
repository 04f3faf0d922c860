"""Compile a chat model once, then generate text from its artifact with no PyTorch. Needs the `pretrained` extra.

python tutorials/generate.py export smol.tar
python tutorials/generate.py ask smol.tar "What is the capital of France?"
"""

import sys
import time

import numpy as np

import bridge

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 64


def export(path: str) -> None:
    import torch
    from torch.export import Dim
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    quantize_(model, Int8DynamicActivationInt8WeightConfig())

    # The model writes to the cache that it is given, so that becomes the state.
    example = {
        "input_ids": torch.arange(8)[None],
        "cache": DynamicCache(config=model.config),
        "logits_to_keep": 1,
    }
    mod = bridge.from_pytorch_quantized(model, example, dynamic_shapes={"input_ids": {1: Dim("tokens")}})
    bridge.compile(mod).save(path)


def ask(path: str, question: str) -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokens = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    session, answer, start = bridge.load(path).session(), [], time.perf_counter()

    # The first call takes the whole prompt, and each later one the token that was just chosen.
    for _ in range(MOST_TOKENS):
        tokens = [int(session(input_ids=np.array([tokens]))["logits"][0, -1].argmax())]
        if tokens == [tokenizer.token_to_id("<|im_end|>")]:
            break
        answer += tokens

    print(tokenizer.decode(answer))
    print(f"{len(answer)} tokens in {time.perf_counter() - start:.2f} s")
    assert not {"torch", "tvm"} & sys.modules.keys()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", path]:
            export(path)
        case ["ask", path, question]:
            ask(path, question)
        case _:
            sys.exit(__doc__)
