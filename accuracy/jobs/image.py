"""Steps of an image classifier on a resident batch, with a sync after each, as the published tables timed them."""

import argparse

import timm
import timm.utils
import torch
import torchvision

parser = argparse.ArgumentParser()
parser.add_argument("model", help="timm's name, or torchvision:NAME")
parser.add_argument("--mode", choices=["train", "backward", "infer"], required=True)
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--precision", choices=["fp32", "amp_fp16", "amp_bf16", "fp16", "bf16"], default="fp32")
parser.add_argument("--layout", choices=["nchw", "nhwc"], default="nchw")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--unfused-attention", action="store_true")
parser.add_argument("--fast-norm", action="store_true")
parser.add_argument("--reparameterize", action="store_true")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
if args.unfused_attention:
    timm.layers.set_fused_attn(False)
timm.layers.set_fast_norm(args.fast_norm)

mixed = args.precision.startswith("amp_")
narrow = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[args.precision.removeprefix("amp_")]
dtype = torch.float32 if mixed else narrow
layout = torch.channels_last if args.layout == "nhwc" else torch.contiguous_format

library, _, name = args.model.rpartition(":")
model = torchvision.models.get_model(name) if library else timm.create_model(name)
if args.reparameterize:
    model = timm.utils.reparameterize_model(model.eval(), inplace=True)
model = model.to(device, dtype, memory_format=layout).train(args.mode != "infer")
forward = torch.compile(model) if args.compile else model
if args.mode == "train":
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4)
images = torch.randn(args.batch, 3, args.size, args.size, device=device, dtype=dtype).contiguous(memory_format=layout)
labels = torch.zeros(args.batch, dtype=torch.long, device=device)

for _ in range(100):
    with torch.set_grad_enabled(args.mode != "infer"), torch.autocast(device, narrow if mixed else None, mixed):
        logits = forward(images)
        loss = None if args.mode == "infer" else torch.nn.functional.cross_entropy(logits, labels)
    if loss is not None:
        loss.backward()
        if args.mode == "train":
            optimizer.step()
        model.zero_grad()
    if device == "cuda":
        torch.cuda.synchronize()
