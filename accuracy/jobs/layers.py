"""Stock layers and losses alone, forward or both ways, at the sizes of Liger-Kernel's baselines."""

import argparse

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

parser = argparse.ArgumentParser()
parser.add_argument("layer")
parser.add_argument("--rows", type=int, required=True)
parser.add_argument("--width", type=int, required=True)
parser.add_argument("--dtype", required=True)
parser.add_argument("--backward", action="store_true")
args = parser.parse_args()
rows, width = args.rows, args.width
torch.set_default_device("cuda")
torch.set_default_dtype(getattr(torch, args.dtype))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleDict({"rms_norm": llama.LlamaRMSNorm(width), "layer_norm": nn.LayerNorm(width)})
        self.labels = torch.zeros(rows, dtype=torch.long)
        self.angles = torch.ones(1, rows, width // 32)

    def forward(self, x, keys):
        match args.layer:
            case "cross_entropy":
                return [nn.functional.cross_entropy(x, self.labels)]
            case "relu_squared":
                return [torch.square(torch.relu(x))]
            case "rope":
                heads = (each.view(1, rows, -1, width // 32).transpose(1, 2) for each in (x, keys))
                return llama.apply_rotary_pos_emb(*heads, self.angles, self.angles)
        return [self.norms[args.layer](x)]


layer = Layer()
inputs = [torch.ones(rows, columns, requires_grad=True) for columns in (width, width // 4)]
gradients = [torch.ones_like(each) for each in layer(*inputs)]
for _ in range(100):
    outputs = layer(*inputs)
    if args.backward:
        torch.autograd.backward(outputs, gradients)
        for each in inputs:
            each.grad = None
