"""The jobs that are really run on a CPU, split into those that the model is fitted on and those that score it.

No held-out job is timed or studied until the model is final. Whoever changes the model because of their scores
must choose ten new ones.
"""

import shlex
from pathlib import Path

_SCRIPT = Path(__file__).resolve().with_name("jobs") / "cpu_loop.py"

HELD_OUT = {
    "dla": "timm.dla34 --batch 6 --length 128 --optimizer sgd",
    "rexnet": "timm.rexnet_100 --batch 6 --length 128",
    "denoiser": "denoiser --batch 8 --length 48 --width 32 --depth 2",
    "pit": "timm.pit_ti_224 --batch 4 --length 224",
    "roberta": "encoder.roberta --batch 12 --length 64 --width 384 --depth 3 --classes 16000",
    "gptj": "decoder.gptj --batch 4 --length 192 --width 256 --depth 3 --classes 6000 --clip",
    "olmo-inference": "decoder.olmo --batch 4 --length 96 --width 384 --depth 6 --classes 6000 --infer --bf16",
    "transcriber": "transcriber --batch 16 --length 120 --width 160 --depth 2 --classes 30 --clip",
    "tabular": "tabular --batch 512 --length 100 --width 320 --depth 4 --classes 7",
    "ranker": "ranker --batch 2048 --length 10 --width 64 --classes 60000",
}

FITTED = {
    # These ten were held out first. They were studied once they had been scored.
    "densenet": "torchvision.densenet121 --batch 4 --length 128 --optimizer sgd",
    "efficientnet": "torchvision.efficientnet_b0 --batch 8 --length 128",
    "unet": "unet --batch 4 --length 96 --width 16 --depth 3 --classes 8",
    "vit": "timm.vit_tiny_patch16_224 --batch 4 --length 224",
    "bert": "encoder.bert --batch 8 --length 128 --width 256 --depth 4 --classes 30522",
    "gpt2": "decoder.gpt2 --batch 4 --length 256 --width 256 --depth 4 --classes 8192 --clip",
    "llama-inference": "decoder.llama --batch 2 --length 128 --width 512 --depth 4 --classes 4096 --infer --bf16",
    "tagger": "tagger --batch 32 --length 40 --width 192 --depth 2 --classes 5000 --clip",
    "autoencoder": "autoencoder --batch 256 --length 784 --width 512 --depth 3",
    "recommender": "recommender --batch 1024 --length 8 --width 32 --depth 12 --classes 20000",
    # These were fitted from the start.
    "resnet18": "torchvision.resnet18 --batch 8 --length 128 --optimizer sgd",
    "resnet18-small": "torchvision.resnet18 --batch 32 --length 32 --optimizer foreach",
    "resnet18-last": "torchvision.resnet18 --batch 8 --length 128 --optimizer sgd --channels-last",
    "resnet18-bf16": "torchvision.resnet18 --batch 8 --length 128 --optimizer sgd --bf16",
    "resnet50-inference": "torchvision.resnet50 --batch 1 --length 224 --infer",
    "resnet50-bf16": "torchvision.resnet50 --batch 4 --length 128 --optimizer sgd --bf16 --channels-last",
    "resnext": "torchvision.resnext50_32x4d --batch 2 --length 128 --optimizer sgd",
    "regnet": "torchvision.regnet_y_400mf --batch 8 --length 112",
    "vgg": "torchvision.vgg11_bn --batch 4 --length 128 --infer",
    "squeezenet": "torchvision.squeezenet1_1 --batch 8 --length 192",
    "mobilenet2": "torchvision.mobilenet_v2 --batch 8 --length 160 --optimizer sgd",
    "mobilenet2-last": "torchvision.mobilenet_v2 --batch 8 --length 96 --optimizer fused --channels-last",
    "mobilenet3": "torchvision.mobilenet_v3_small --batch 16 --length 128",
    "mobilenet3-tiny": "torchvision.mobilenet_v3_small --batch 1 --length 32 --infer",
    "mnasnet": "torchvision.mnasnet0_5 --batch 16 --length 128 --optimizer sgd",
    "shufflenet": "torchvision.shufflenet_v2_x1_0 --batch 8 --length 128 --optimizer foreach",
    "swin": "torchvision.swin_t --batch 1 --length 224 --optimizer fused",
    "inception": "timm.inception_v3 --batch 2 --length 139 --optimizer sgd",
    "poolformer": "timm.poolformer_s12 --batch 4 --length 128",
    "mixer": "timm.mixer_s32_224 --batch 4 --length 224 --optimizer sgd",
    "lenet": "lenet --batch 64 --length 28 --width 32 --classes 10",
    "lenet-tiny": "lenet --batch 2 --length 12 --width 4 --classes 10 --optimizer sgd",
    "generator": "generator --batch 16 --length 64 --width 32",
    "signal": "signal --batch 16 --length 1024 --width 64 --depth 4 --classes 10",
    "transformer": "transformer --batch 16 --length 64 --width 256 --depth 3 --classes 2000",
    "transformer-long": "transformer --batch 2 --length 768 --width 128 --depth 2 --classes 500",
    "transformer-tiny": "transformer --batch 2 --length 4 --width 64 --depth 4 --classes 10 --optimizer fused",
    "transformer-bf16": "transformer --batch 8 --length 128 --width 384 --depth 2 --classes 2000 --bf16",
    "transformer-inference": "transformer --batch 16 --length 128 --width 256 --depth 3 --classes 100 --infer",
    "neox": "decoder.gpt_neox --batch 2 --length 512 --width 256 --depth 3 --classes 12000 --clip",
    "neox-tiny": "decoder.gpt_neox --batch 1 --length 8 --width 64 --depth 4 --classes 50 --clip",
    "neox-bf16": "decoder.gpt_neox --batch 4 --length 128 --width 384 --depth 3 --classes 4000 --bf16",
    "phi-token": "decoder.phi --batch 1 --length 1 --width 1024 --depth 4 --classes 8000 --infer",
    "phi-tiny": "decoder.phi --batch 1 --length 4 --width 64 --depth 6 --classes 50 --infer --bf16",
    "bloom": "decoder.bloom --batch 8 --length 96 --width 192 --depth 3 --classes 3000 --optimizer foreach",
    "albert": "encoder.albert --batch 4 --length 96 --width 512 --depth 4 --classes 10000",
    "lstm": "lstm --batch 20 --length 35 --width 400 --depth 2 --classes 10000 --optimizer sgd --clip",
    "lstm-narrow": "lstm --batch 64 --length 100 --width 64 --depth 1 --classes 80",
    "gru": "gru --batch 32 --length 48 --width 256 --depth 2 --classes 500",
    "gru-tiny": "gru --batch 2 --length 32 --width 16 --depth 1 --classes 10",
    "mlp-wide": "mlp --batch 64 --width 2048 --depth 4",
    "mlp-batch": "mlp --batch 4096 --width 256 --depth 4 --classes 10 --optimizer sgd",
    "mlp": "mlp --batch 128 --width 256 --depth 3 --classes 10",
    "mlp-tiny": "mlp --batch 8 --width 16 --depth 12 --classes 10",
    "mlp-tiny-foreach": "mlp --batch 8 --width 16 --depth 12 --classes 10 --optimizer foreach --clip",
    "mlp-tiny-sgd": "mlp --batch 8 --width 16 --depth 12 --classes 10 --optimizer sgd",
    "mlp-tiny-bf16": "mlp --batch 8 --width 16 --depth 12 --classes 10 --optimizer fused --bf16",
    "mlp-tiny-inference": "mlp --batch 8 --width 16 --depth 12 --classes 10 --infer",
    "mlp-shallow": "mlp --batch 8 --width 16 --depth 1 --classes 10",
    "mlp-shallow-sgd": "mlp --batch 8 --width 16 --depth 1 --classes 10 --optimizer sgd",
    "mlp-deep-fused": "mlp --batch 8 --width 16 --depth 48 --classes 10 --optimizer fused",
    "mlp-deep-foreach": "mlp --batch 8 --width 16 --depth 48 --classes 10 --optimizer foreach",
    "mlp-deep-inference": "mlp --batch 8 --width 16 --depth 48 --classes 10 --infer --bf16",
    "gru-tiny-inference": "gru --batch 2 --length 32 --width 16 --depth 1 --classes 10 --infer",
    "bloom-tiny": "decoder.bloom --batch 1 --length 8 --width 64 --depth 6 --classes 50 --optimizer fused",
    "words": "words --batch 512 --length 16 --width 128 --classes 100000",
    "words-small": "words --batch 2048 --length 32 --width 48 --classes 8000 --optimizer sgd",
    "assorted": "assorted --batch 1024 --width 1024 --optimizer sgd",
    "assorted-small": "assorted --batch 256 --width 256 --optimizer sgd",
}


def words(name: str) -> tuple[str, ...]:
    """What would follow ``python``."""
    return (str(_SCRIPT), *shlex.split((HELD_OUT | FITTED)[name]))
