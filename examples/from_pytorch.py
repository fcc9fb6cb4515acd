"""Take ResNet-18 from PyTorch to a checked int8 file. photos.npy holds normalized pictures, as [N, 3, 224, 224]."""

import numpy as np
import torch
import transformers

import ai_quant

model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
loader = torch.utils.data.DataLoader(np.load("photos.npy"), batch_size=16)
print(ai_quant.quantize(model, "static_wi8_ai8", data=loader, output="resnet18_int8.tflite"))
