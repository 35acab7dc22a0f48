"""A textbook fp32 training loop, as xMem's table describes its runs.

The table does not say how the loop was written. This form was chosen on the fitting side, once for all rows: the
outputs stay in a variable until the next pass replaces them, and gradients are cleared before the forward pass.
"""

import argparse

import torch

# The figures that differ from Transformers' defaults, from each model's config.json on the Hugging Face Hub.
# Cerebras-GPT's file was not to hand: its figures are recalled, and give the 111M parameters of its name.
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LANGUAGE_MODELS = {
    "distilbert/distilgpt2": ("gpt2", {"n_layer": 6}),
    "cerebras/Cerebras-GPT-111M": (
        "gpt2",
        {"n_layer": 10, "n_positions": 2048, "activation_function": "gelu", **NO_DROPOUT},
    ),
    "EleutherAI/gpt-neo-125M": (
        "gpt_neo",
        {"hidden_size": 768, "num_layers": 12, "num_heads": 12, "attention_types": [[["global", "local"], 6]]},
    ),
    "t5-small": ("t5", {"decoder_start_token_id": 0}),
}

parser = argparse.ArgumentParser()
parser.add_argument("model", help="one of the above, or torchvision's name")
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--size", type=int, required=True, help="an image's side, or a sequence's length")
parser.add_argument("--classes", type=int)
parser.add_argument("--optimizer", required=True)
args = parser.parse_args()

if args.model in LANGUAGE_MODELS:
    import transformers

    kind, figures = LANGUAGE_MODELS[args.model]
    head = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = head.from_config(transformers.AutoConfig.for_model(kind, **figures))
else:
    import torchvision

    model = torchvision.models.get_model(args.model, num_classes=args.classes)
model.cuda().train()
optimizer = getattr(torch.optim, args.optimizer)(model.parameters(), lr=1e-4)

for _ in range(100):
    optimizer.zero_grad()
    if args.model in LANGUAGE_MODELS:
        tokens = torch.randint(1000, (args.batch, args.size)).cuda()
        outputs = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
        loss = outputs.loss
    else:
        images = torch.empty(args.batch, 3, args.size, args.size).cuda()
        labels = torch.zeros(args.batch, dtype=torch.long).cuda()
        outputs = model(images)
        loss = torch.nn.functional.cross_entropy(outputs, labels)
    loss.backward()
    optimizer.step()
