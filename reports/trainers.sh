# shellcheck shell=bash
# The record scripts source this file. For each Trainer and engine, it writes a job to train.py and
# calls their function `record` with a name such as `lightning-zero2`.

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
