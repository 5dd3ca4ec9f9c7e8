"""Fetch or export the ONNX models that the docs measure: python tools/export_models.py FOLDER.

It needs huggingface_hub, onnxscript, torch and transformers. Models that exist are left alone.
"""

from __future__ import annotations

import argparse
import shutil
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


def export_classifier(path, name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    export(path, model, {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: BATCH}, "logits")


def export_language_model(path, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.randint(1000, (2, 16))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    export(path, model, inputs, {0: BATCH, 1: SEQUENCE}, "logits", use_cache=False)


def export_speech_encoder(path, name):
    model = transformers.WhisperModel.from_pretrained(name).encoder
    inputs = {"input_features": torch.randn(2, 80, 3000)}
    export(path, model, inputs, {0: BATCH}, "last_hidden_state")


EXPORTS = {
    "distilgpt2": (export_language_model, "distilbert/distilgpt2"),
    "resnet50": (export_classifier, "microsoft/resnet-50"),
    "vit": (export_classifier, "google/vit-base-patch16-224"),
    "whisper_encoder": (export_speech_encoder, "openai/whisper-tiny"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in DOWNLOADS.items():
        if not (path := folder / f"{name}.onnx").exists():
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)
    for name, (exporter, source) in EXPORTS.items():
        if not (path := folder / f"{name}.onnx").exists():
            exporter(path, source)


if __name__ == "__main__":
    main()
