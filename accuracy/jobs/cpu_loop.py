"""An ordinary loop that trains a model on the CPU, or runs it, on one batch."""

import argparse

import torch
from cpu_models import Task, build
from torch import Tensor, nn
from torch.nn import functional


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for size in ("--batch", "--length", "--width", "--depth"):
        parser.add_argument(size, type=int)
    parser.add_argument("--classes", type=int, default=1000, help="or the size of the vocabulary")
    parser.add_argument("--optimizer", choices=("adamw", "foreach", "fused", "sgd"), default="adamw")
    for switch in ("--bf16", "--channels-last", "--clip", "--infer"):
        parser.add_argument(switch, action="store_true")
    return parser.parse_args()


def make_optimizer(name: str, model: nn.Module) -> torch.optim.Optimizer:
    # So slow a rate never learns the one batch, whose gradients would then vanish.
    rate = 1e-6
    if name == "sgd":
        return torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    return torch.optim.AdamW(model.parameters(), rate, foreach=name == "foreach", fused=name == "fused")


def loss_of(task: Task) -> Tensor:
    outputs = task.model(task.inputs)
    outputs = getattr(outputs, "logits", outputs)
    if task.targets.is_floating_point():
        return functional.mse_loss(outputs, task.targets)
    if task.targets.dim() == 2:
        return functional.cross_entropy(outputs.flatten(0, 1), task.targets.flatten())
    return functional.cross_entropy(outputs, task.targets)


def main() -> None:
    options = parse_options()
    task = build(options)
    if options.channels_last:
        task.model.to(memory_format=torch.channels_last)
    task.model.train(not options.infer)
    optimizer = make_optimizer(options.optimizer, task.model)
    for _ in range(1_000_000):
        with torch.set_grad_enabled(not options.infer), torch.autocast("cpu", torch.bfloat16, options.bf16):
            loss = loss_of(task)
        if not options.infer:
            loss.backward()
            if options.clip:
                nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()
