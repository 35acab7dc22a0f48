"""Set the predicted peak of allocated memory beside that of a real CPU run of the same script.

The real peak is read from the profiler's allocation events, which see every tensor without changing any op.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import dryfit

MODELS = {
    "resnet50": "images(torchvision.models.resnet50(), 8, 224)",
    "resnet18_small": "images(torchvision.models.resnet18(), 256, 32)",
    "regnet_y": "images(torchvision.models.regnet_y_800mf(), 16, 224)",
    "mobilenet_v3": "images(torchvision.models.mobilenet_v3_large(), 16, 224)",
    "convnext_tiny": "images(torchvision.models.convnext_tiny(), 8, 224)",
    "vit_b_32": "images(torchvision.models.vit_b_32(), 16, 224)",
    "gpt2": "tokens(T.GPT2LMHeadModel(T.GPT2Config()), 2, 256)",
    "bert": "tokens(T.BertForMaskedLM(T.BertConfig(num_hidden_layers=4)), 8, 256)",
    "llama": "tokens(T.LlamaForCausalLM(T.LlamaConfig(**SMALL_LLAMA)), 4, 512)",
    "t5": "tokens(T.T5ForConditionalGeneration(T.T5Config(decoder_start_token_id=0)), 4, 256)",
    "lstm": "recurrent(torch.nn.LSTM(512, 512, 2), 64, 200)",
    "lstm_small": "recurrent(torch.nn.LSTM(256, 256, 2, batch_first=True), 32, 16)",
    "gru": "recurrent(torch.nn.GRU(512, 512, 2), 64, 100)",
}
JOB = """
import torch
{imports}

SMALL_LLAMA = dict(hidden_size=512, intermediate_size=1376, num_hidden_layers=4, num_attention_heads=8)

def images(model, batch, side):
    return model, lambda: model(torch.randn(batch, 3, side, side)).logsumexp(1).mean()

def tokens(model, batch, length):
    return model, lambda: model(ids := torch.randint(1000, (batch, length)), labels=ids).loss

def recurrent(model, batch, length):
    return model, lambda: model(torch.randn(length, batch, model.input_size))[0].square().mean()

def main():
    model, loss = {model}
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(2):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

if __name__ == "__main__":
    main()
"""
PROFILE = """
import itertools, job, torch
with torch.profiler.profile(profile_memory=True) as profile:
    job.main()
events = sorted(
    (event.start_ns(), event.nbytes())
    for event in profile.profiler.kineto_results.events()
    if event.name() == "[memory]"
)
print(max(itertools.accumulate(size for _, size in events)))
"""


def main() -> None:
    print(f"{'model':<14}{'real MiB':>10}{'predicted':>11}{'error':>8}")
    for name in sys.argv[1:] or MODELS:
        model = MODELS[name]
        imports = "import transformers as T" if "T." in model else "import torchvision"
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "job.py")
            script.write_text(JOB.format(imports=imports, model=model))
            real = subprocess.run([sys.executable, "-c", PROFILE], cwd=folder, capture_output=True, check=True)
            predicted_bytes = dryfit.plan(script, on="local").options[0].peak_allocated_bytes
        real_bytes = json.loads(real.stdout)
        error = predicted_bytes / real_bytes - 1
        print(f"{name:<14}{real_bytes / 2**20:>10.0f}{predicted_bytes / 2**20:>11.0f}{error:>+8.1%}", flush=True)


if __name__ == "__main__":
    main()
