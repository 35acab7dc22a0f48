"""Forward passes of a Hugging Face model in fp32 with eager attention, as NeuSight timed them."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["bert", "gpt2", "opt"])
for size in ("layers", "hidden", "heads", "ffn", "vocab", "positions", "batch", "length"):
    parser.add_argument(f"--{size}", type=int, required=True)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()

ffn_key = {"bert": "intermediate_size", "gpt2": "n_inner", "opt": "ffn_dim"}[args.kind]
config = transformers.AutoConfig.for_model(
    args.kind,
    num_hidden_layers=args.layers,
    hidden_size=args.hidden,
    num_attention_heads=args.heads,
    vocab_size=args.vocab,
    max_position_embeddings=args.positions,
    pad_token_id=0,
    use_cache=False,
    **{ffn_key: args.ffn},
)
head = transformers.AutoModelForSequenceClassification if args.kind == "bert" else transformers.AutoModelForCausalLM
model = head.from_config(config, attn_implementation="eager").cuda().eval()
forward = torch.compile(model) if args.compile else model
tokens = torch.ones(args.batch, args.length, dtype=torch.long, device="cuda")

with torch.no_grad():
    for _ in range(100):
        forward(tokens)
        torch.cuda.synchronize()
