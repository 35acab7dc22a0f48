"""torchvision's models on a small batch that is copied from the host each step, with no optimizer."""

import argparse

import torch
import torchvision

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--half", action="store_true")
parser.add_argument("--backward", action="store_true")
args = parser.parse_args()

torch.backends.cudnn.benchmark = True
dtype = torch.float16 if args.half else torch.float32
model = torchvision.models.get_model(args.model).to("cuda", dtype).train(args.backward)
images = torch.randn(args.batch, 3, 224, 224, dtype=dtype)
labels = torch.zeros(args.batch, dtype=torch.long, device="cuda")

for _ in range(100):
    with torch.set_grad_enabled(args.backward):
        logits = model(images.cuda())
    if args.backward:
        torch.nn.functional.cross_entropy(logits, labels).backward()
        model.zero_grad()
    torch.cuda.synchronize()
