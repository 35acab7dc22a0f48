"""Real dry runs against a few published step times, so that error cannot grow unnoticed.

These are from the fitting side, so that they can be looked at freely. Sources:
  sitar-lab/NeuSight 6945927d, MIT: forward passes in fp32
  huggingface/pytorch-image-models aa4b5850, Apache-2.0: timm's benchmarks
  lambdal/deeplearning-benchmark aa5addb6: ResNet-50
  foundation-model-stack/fms-acceleration 876e2ed6, Apache-2.0: SantaCoder under the Trainer
"""

from pathlib import Path

import pytest

import dryfit

JOBS = Path(__file__).parents[2] / "accuracy" / "jobs"
BERT = "language bert --layers=24 --hidden=1024 --heads=16 --ffn=4096 --vocab=30522 --positions=512 --length=512"
GPT2 = "language gpt2 --layers=36 --hidden=1280 --heads=20 --ffn=5120 --vocab=50257 --positions=1024 --length=1024"
TRAIN = "image --mode=train --precision=amp_fp16 --unfused-attention"
INFER = "image --mode=infer --precision=amp_fp16 --fast-norm"

# The job, the error allowed, and the milliseconds measured on each GPU.
PUBLISHED = [
    (f"{BERT} --batch=8", 0.05, {"h100": 69.84, "v100-pcie-32gb": 257.4, "p100-pcie-16gb": 450.1, "mi210": 124.2}),
    (f"{GPT2} --batch=4", 0.06, {"h100": 215.0, "a100-pcie-40gb": 535.8, "t4": 2505}),
    (f"{GPT2} --batch=4 --compile", 0.04, {"h100": 174.7, "a100-pcie-40gb": 477.6}),
    ("finetune bigcode/gpt_bigcode-santacoder --batch=4 --length=2048", 0.04, {"a100-sxm-80gb": 476.6}),
    (f"{TRAIN} resnet50 --batch=1280", 0.07, {"h100": 477.2, "gh200": 449.9}),
    (f"{TRAIN} cspresnet50 --batch=384 --size=256 --layout=nhwc", 0.07, {"rtx-3090": 367.6}),
    (f"{TRAIN} efficientnet_b1 --batch=256", 0.08, {"rtx-3090": 247.0}),
    (f"{TRAIN} crossvit_18_240 --batch=128 --size=240", 0.06, {"rtx-3090": 312.6}),
    (f"{INFER} efficientnet_b1 --batch=1024", 0.05, {"rtx-3090": 211.3, "rtx-4090": 165.6}),
    (f"{INFER} crossvit_18_240 --batch=1024 --size=240 --compile", 0.08, {"rtx-4090": 231.7}),
]


@pytest.mark.parametrize(("job", "allowed", "measured_ms"), PUBLISHED, ids=range(len(PUBLISHED)))
def test_steps_agree_with_published_runs(job, allowed, measured_ms):
    script, *arguments = job.split()
    result = dryfit.plan(JOBS / f"{script}.py", *arguments, on=list(measured_ms), every_edit=False)
    as_written = [option for option in result.plan.options if not option.changes]
    assert [1e3 * option.step_seconds for option in as_written] == pytest.approx(list(measured_ms.values()), allowed)
    assert {option.basis for option in as_written} == {"fitted"}
