"""Transcribe English speech with whisper-tiny. Needs the `pretrained` extra.

python tutorials/transcribe.py speech.wav

The file is mono, 16-bit, at 16 kHz, and up to 30 seconds long: ffmpeg -i any.mp3 -ac 1 -ar 16000 speech.wav
"""

import sys
import time
import wave

import numpy as np
import torch
from torch.export import Dim
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration, WhisperProcessor

import bridge

NAME = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

if len(sys.argv) != 2:
    sys.exit(__doc__)
with wave.open(sys.argv[1]) as file:
    if file.getparams()[:3] != (1, 2, 16000) or file.getnframes() > 30 * 16000:
        sys.exit(__doc__)
    samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15

processor = WhisperProcessor.from_pretrained(NAME)
features = processor(samples, sampling_rate=16000, return_tensors="np").input_features
tokens = processor.tokenizer.convert_tokens_to_ids(PROMPT)

model = WhisperForConditionalGeneration.from_pretrained(NAME).eval()
quantize_(model, Int8DynamicActivationInt8WeightConfig())

# The encoder runs once for a recording. The decoder runs for each token, and its cache is the state.
encoder = bridge.compile(bridge.from_pytorch_quantized(model.get_encoder(), features))
example = {
    "encoder_outputs": (torch.zeros(encoder.outputs[0].shape),),
    "decoder_input_ids": torch.tensor([tokens]),
    "cache": EncoderDecoderCache(DynamicCache(config=model.config), DynamicCache(config=model.config)),
}
axes = {"decoder_input_ids": {1: Dim("tokens")}}
session = bridge.compile(bridge.from_pytorch_quantized(model, example, dynamic_shapes=axes)).session()

text, start = [], time.perf_counter()
audio = (encoder(features)["last_hidden_state"],)
while tokens != [processor.tokenizer.eos_token_id] and len(text) < model.config.max_target_positions - len(
    PROMPT
):
    logits = session(encoder_outputs=audio, decoder_input_ids=np.array([tokens]))["logits"]
    tokens = [int(logits[0, -1].argmax())]
    text += tokens

print(processor.decode(text, skip_special_tokens=True).strip())
print(f"{len(text)} tokens in {time.perf_counter() - start:.2f} s")
