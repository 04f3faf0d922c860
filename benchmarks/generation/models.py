"""The same checkpoint, quantized by torchao for us and by llama.cpp for itself."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim
from torchao import quantization as ao

import bridge
from benchmarks.fresh import Figures, megabytes
from benchmarks.generation import MODEL
from benchmarks.generation.engines import llama_library

_CONFIGS = {
    8: ao.Int8DynamicActivationInt8WeightConfig(),
    4: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
}


def language_model(bits: int | None = None) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    if bits:
        ao.quantize_(model, _CONFIGS[bits])
    return model


def imported(model: Any) -> Any:
    example = {
        "input_ids": torch.arange(8)[None],
        "cache": transformers.DynamicCache(config=model.config),
        "logits_to_keep": 1,
    }
    return bridge.from_pytorch_quantized(model, example, dynamic_shapes={"input_ids": {1: Dim("tokens")}})


def write_artifact(bits: int, path: str) -> Figures:
    """The time includes our Python imports, and the memory the source model."""
    model, start = language_model(bits), time.perf_counter()
    bridge.compile(imported(model)).save(path)
    return {"seconds": time.perf_counter() - start, "peak": megabytes("VmHWM")}


def write_gguf(model: Any, kind: str, path: Path) -> None:
    """`kind` is a type such as "Q8_0". The file has no tokenizer."""
    import gguf

    config, plain = model.config, path.with_suffix(".float")
    writer = gguf.GGUFWriter(plain, "llama")
    writer.add_tokenizer_model("none")
    for key, value in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
    }.items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbouring channels, not the two halves.
            weights = weights.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    llama = llama_library()
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if status := llama.llama_model_quantize(bytes(plain), bytes(path), settings):
        raise RuntimeError(f"llama_model_quantize returned {status}")
    plain.unlink()
