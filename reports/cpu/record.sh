#!/usr/bin/env bash
# Records a probe on two CPU ranks for each Trainer and engine, or for those named, such as
# `lightning-zero2`. It works in a scratch folder, so that the reports hold only relative paths.
set -euo pipefail
reports=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
wanted=" $* "

record() {
    [[ $wanted == "  " || $wanted == *" $1 "* ]] || return 0
    # A probe that fails is a record too.
    zdoctor probe train.py --cpu 2 --precision fp32,bf16 --log-dir logs --format json \
        > report.json || [[ $? == 1 ]]
    mv report.json "$reports/$1.json"
}

lightning() {
    cat > train.py <<PYTHON
import lightning as L
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 8)

    def configure_model(self):
        ${3:-pass}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

L.Trainer(devices=2, strategy=$2).fit(Model())
PYTHON
    record "lightning-$1"
}

transformers() {
    cat > train.py <<PYTHON
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

arguments = TrainingArguments("out", gradient_accumulation_steps=2, $2)
Trainer(AutoModelForCausalLM.from_pretrained("model"), arguments).train()
PYTHON
    record "transformers-$1"
}

lightning ddp '"ddp", gradient_clip_val=1.0'
lightning fsdp1 'FSDPStrategy(auto_wrap_policy={torch.nn.Linear})'
lightning fsdp2 'ModelParallelStrategy(2, 1), gradient_clip_val=1.0' \
    'fully_shard(self.net, mesh=self.device_mesh["data_parallel"])'
transformers ddp ''
for version in 1 2; do
    transformers "fsdp$version" "fsdp=True, fsdp_config={'version': $version}"
done
for stage in 0 1 2 3; do
    lightning "zero$stage" "DeepSpeedStrategy(stage=$stage), gradient_clip_val=1.0"
    transformers "zero$stage" "deepspeed={
        'train_micro_batch_size_per_gpu': 'auto',
        'gradient_accumulation_steps': 'auto',
        'gradient_clipping': 'auto',
        'zero_optimization': {'stage': $stage, 'stage3_gather_16bit_weights_on_model_save': True},
    }"
done
