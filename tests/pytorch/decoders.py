"""Tiny random decoders from transformers, and streams of calls for them."""

import torch
import transformers as hf
from torch.export import Dim
from torchao import quantization as ao

from tests.pytorch.configs import KEEP

WORDS = 61
WEIGHTS_ONLY = ao.Int8WeightOnlyConfig(**KEEP)
_LLAMA = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
_WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_LLAMA),
    "qwen": lambda: hf.Qwen3Config(**_LLAMA | {"num_hidden_layers": 1}, head_dim=32),
    "mistral": lambda: hf.MistralConfig(**_LLAMA | {"num_hidden_layers": 1}, sliding_window=6),
    "gpt2": lambda: hf.GPT2Config(vocab_size=WORDS, n_embd=32, n_layer=1, n_head=2, n_positions=32, **_IDS),
    "t5": lambda: hf.T5Config(
        vocab_size=WORDS, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, **_IDS
    ),
    "whisper": lambda: hf.WhisperConfig(
        vocab_size=WORDS, d_model=32, num_mel_bins=8, max_source_positions=10, **_WHISPER, **_IDS
    ),
}


def decoder(family, quantization=WEIGHTS_ONLY):
    """With weights large enough that every token, and its position, shows in the logits."""
    torch.manual_seed(0)
    config = CONFIGS[family]()
    config.initializer_range = config.init_std = 0.2
    kinds = {"t5": hf.AutoModelForSeq2SeqLM, "whisper": hf.AutoModelForSpeechSeq2Seq}
    model = kinds.get(family, hf.AutoModelForCausalLM).from_config(config).eval()
    if quantization:
        ao.quantize_(model, quantization)
    return model


def cache_for(model):
    if model.config.is_encoder_decoder:
        return hf.EncoderDecoderCache(
            hf.DynamicCache(config=model.config), hf.DynamicCache(config=model.config)
        )
    return hf.DynamicCache(config=model.config)


def stream(model, lengths, steps, *, has_mask):
    """The inputs of a prompt, and of the calls after it. Shorter prompts are padded on the left."""
    batch, prefix = len(lengths), "decoder_" * model.config.is_encoder_decoder
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    source = {}
    if model.config.model_type == "t5":
        source = {"input_ids": torch.randint(WORDS, (batch, 4 + lengths[0]))}
    elif model.config.model_type == "whisper":
        source = {"input_features": torch.randn(batch, 8, 20)}
    for number, tokens in enumerate([max(lengths), *steps]):
        mask = torch.cat([mask, torch.ones(batch, tokens * bool(number), dtype=mask.dtype)], 1)
        masks = {f"{prefix}attention_mask": mask} if has_mask else {}
        yield source | {f"{prefix}input_ids": torch.randint(WORDS, (batch, tokens))} | masks


def open_axes(call):
    """Every input's batch, and its length unless it is audio."""
    names = {"input_ids": "tokens", "decoder_input_ids": "targets"}
    return {
        name: {0: Dim("batch")} | ({} if x.is_floating_point() else {1: Dim(names.get(name, "total"))})
        for name, x in call.items()
    }
