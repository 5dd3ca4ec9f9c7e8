"""Fetch or export the ONNX models that the docs measure: python tools/export_models.py FOLDER.

It needs huggingface_hub, onnxscript, torch and transformers. Models that exist are left alone.
With --small it exports the same architectures in little, with seeded weights, and fetches nothing.
"""

from __future__ import annotations

import argparse
import shutil
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

BATCH = torch.export.Dim("batch", max=64)
SEQUENCE = torch.export.Dim("sequence", max=1024)
DOWNLOADS = {"minilm": "onnx/model.onnx", "minilm_quantized": "onnx/model_quantized.onnx"}


class FirstResult(torch.nn.Module):
    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def export(path, model, inputs, axes, output, **fixed):
    torch.onnx.export(
        FirstResult(model, list(inputs), **fixed).eval(),
        (list(inputs.values()),),
        path,
        dynamo=True,
        dynamic_shapes=([axes] * len(inputs),),
        input_names=list(inputs),
        output_names=[output],
    )


def export_classifier(path, model):
    size = getattr(model.config, "image_size", 224)
    export(path, model, {"pixel_values": torch.randn(2, 3, size, size)}, {0: BATCH}, "logits")


def export_text_model(path, model, output="logits"):
    tokens = torch.randint(1000, (2, 16))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    export(path, model, inputs, {0: BATCH, 1: SEQUENCE}, output, use_cache=False)


def export_speech_encoder(path, model):
    inputs = {"input_features": torch.randn(2, 80, 2 * model.config.max_source_positions)}
    export(path, model.encoder, inputs, {0: BATCH}, "last_hidden_state")


CLASSIFIER = transformers.AutoModelForImageClassification
KINDS = {
    "distilgpt2": (export_text_model, transformers.AutoModelForCausalLM),
    "minilm": (partial(export_text_model, output="last_hidden_state"), transformers.AutoModel),
    "resnet50": (export_classifier, CLASSIFIER),
    "vit": (export_classifier, CLASSIFIER),
    "whisper_encoder": (export_speech_encoder, transformers.AutoModel),
}
PRETRAINED = {
    "distilgpt2": "distilbert/distilgpt2",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "whisper_encoder": "openai/whisper-tiny",
}
LAYERS = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
SMALL = {
    "distilgpt2": transformers.GPT2Config(vocab_size=1000, **LAYERS),
    "minilm": transformers.BertConfig(
        vocab_size=1000, max_position_embeddings=1024, intermediate_size=96, **LAYERS
    ),
    "resnet50": transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], num_labels=10, image_size=64
    ),
    "vit": transformers.ViTConfig(image_size=64, intermediate_size=96, num_labels=10, **LAYERS),
    "whisper_encoder": transformers.WhisperConfig(
        d_model=48, encoder_layers=2, encoder_ffn_dim=96, max_source_positions=100
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, file in {} if options.small else DOWNLOADS.items():
        if not (path := options.folder / f"{name}.onnx").exists():
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)
    for name, source in (SMALL if options.small else PRETRAINED).items():
        if not (path := options.folder / f"{name}.onnx").exists():
            torch.manual_seed(0)
            exporter, kind = KINDS[name]
            exporter(path, (kind.from_config if options.small else kind.from_pretrained)(source))


if __name__ == "__main__":
    main()
