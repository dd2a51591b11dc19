"""Settings that look wrong but work. No rule may report an error or a warning on them."""

import pytest
from setups import (
    AUTO,
    MICRO,
    accelerate,
    alone,
    lightning,
    plain,
    torch_loop,
    trainer,
    zero,
)
from support import found

CPU = {"device": "cpu"}
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
CONFIGURES = """
    def configure_model(self):
        if self.net is None:
            self.net = nn.Linear(8, 8)
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
"""
MESH = "ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)"
SBATCH = "#SBATCH --nodes=1\n#SBATCH --ntasks=1\n"
VALID = {
    "comments and trailing commas": plain(
        f'{{"{MICRO}": 4, // a note\n "optimizer": {{"type": "Adam",}},}}'
    ),
    "5e8 as a size": alone('{"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}}'),
    "quoted stage and switch": alone({**zero("3"), "fp16": {"enabled": "false"}}),
    "bfloat16 as a section": alone({**zero(1), "bfloat16": {"enabled": True}}),
    "zero_optimization true": alone({MICRO: 4, "zero_optimization": True}),
    "cpu_offload alone": plain({**ADAM, **zero(2, cpu_offload=True)}),
    "stage-3 keys at stage 2": alone(zero(2, stage3_max_live_parameters=1e9)),
    "one batch size": plain({**ADAM, MICRO: None, "train_batch_size": 32}),
    "two precision blocks": alone(
        {**zero(1), "fp16": {"enabled": False}, "bf16": {"enabled": True}}
    ),
    "ZeRO in fp32": plain({**ADAM, **zero(3, offload_optimizer=CPU, offload_param=CPU)}),
    "offload at stage 1": plain({**ADAM, **zero(1, offload_optimizer=CPU)}),
    "torch's AdamW allowed": plain(
        {**zero(2, offload_optimizer=CPU), "zero_force_ds_cpu_optimizer": False},
        "AdamW(net.parameters())",
    ),
    "SGD by name": plain({"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}),
    "WarmupLR without a peak": plain({**ADAM, "scheduler": {"type": "WarmupLR", "params": {}}}),
    "torch_autocast with bf16": alone(
        {**zero(1), "bf16": {"enabled": True}, "torch_autocast": {"enabled": True}}
    ),
    "auto buckets": plain({**ADAM, **zero(3, reduce_bucket_size="auto")}),
    "no batch key or optimizer": lightning(f"strategy=DeepSpeedStrategy(config={zero(2)})"),
    "a micro-batch size that differs from the loader's": lightning(
        f"strategy=DeepSpeedStrategy(config={ {MICRO: 1, **zero(2)} })"
    ),
    "a consistent global batch": lightning(
        f"strategy=DeepSpeedStrategy(config={ {'train_batch_size': 16, **zero(2)} }), "
        "accumulate_grad_batches=2"
    ),
    "SGD under Lightning's config": lightning(
        "strategy='deepspeed'",
        "def configure_optimizers(self): return torch.optim.SGD(self.parameters())",
    ),
    "norm clipping under DeepSpeed": lightning("strategy='deepspeed', gradient_clip_val=1.0"),
    "a lambda that is never pickled": lightning(
        "strategy='deepspeed', callbacks=[L.pytorch.callbacks.LambdaCallback(on_fit_end=lambda "
        "*_: 0)]",
        "def configure_optimizers(self): return [o := AdamW(self.parameters())], "
        "[torch.optim.lr_scheduler.LambdaLR(o, lambda n: 1)]",
    ),
    "a module saved under DDP": lightning(
        "strategy='ddp'",
        "def __init__(self, net=nn.Linear(8, 8)): super().__init__(); "
        "self.save_hyperparameters(); self.net = net",
    ),
    "test on other ranks at stage 2": {
        **lightning("strategy='deepspeed_stage_2'", run="test(Mine(), ckpt_path='last.ckpt')"),
        "last.ckpt/checkpoint/zero_pp_rank_0_mp_rank_00_optim_states.pt": "",
    },
    "the installed Lightning and DeepSpeed": lightning("strategy='deepspeed_stage_3'"),
    "value clipping under FSDP": lightning(
        "strategy='fsdp', gradient_clip_val=1.0, gradient_clip_algorithm='value'"
    ),
    "frozen layers under Lightning's FSDP": lightning(
        "strategy='fsdp'",
        "def __init__(self): super().__init__(); self.a, self.b = nn.Linear(8, "
        "8).requires_grad_(False), nn.Linear(8, 8)",
    ),
    "norm clipping under ModelParallel": lightning(
        f"strategy={MESH}, gradient_clip_val=1.0", "net = None" + CONFIGURES.replace("\n    ", "\n")
    ),
    "loading with configure_model": lightning(
        "strategy='ddp'",
        "def configure_model(self): self.net = nn.Linear(8, 8)",
        "fit(Mine()); Mine.load_from_checkpoint('last.ckpt')",
    ),
    "precision 16": lightning("strategy='ddp', precision=16"),
    "precision bf16": lightning("strategy='deepspeed', precision='bf16'"),
    "1e-4 in LightningCLI": {
        "config.yaml": "trainer: {devices: 2}\n"
        "optimizer: {class_path: torch.optim.AdamW, init_args: {lr: "
        "1e-4}}"
    },
    "torchrun inside SLURM": {
        **lightning("strategy='ddp', devices=2"),
        "run.sh": SBATCH + "srun torchrun --nproc_per_node 2 train.py",
    },
    "Lightning starts its own ranks": {
        **lightning("strategy='ddp', devices=2"),
        "run.sh": "python train.py",
    },
    "optimizer before DDP": torch_loop("optimizer = AdamW(net.parameters()); model = DDP(net)"),
    "optimizer before FSDP that keeps parameters": torch_loop(
        "optimizer = AdamW(net.parameters()); model = FSDP(net, use_orig_params=True)"
    ),
    "torch's clipping under FSDP2": torch_loop(
        "model = fully_shard(net); optimizer = AdamW(net.parameters())",
        "nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
    ),
    "a seed for each rank under DDP": torch_loop(
        "torch.manual_seed(dist.get_rank()); model = DDP(net); optimizer = AdamW(net.parameters())"
    ),
    "non-reentrant activation checkpointing": torch_loop(
        "class Again(nn.Linear):\n"
        "    def forward(self, x): return checkpoint(net, x, use_reentrant=False)\n"
        "model = DDP(Again(8, 8), find_unused_parameters=True); optimizer = AdamW(net.parameters())"
    ),
    "accumulation without its key": trainer(
        {**AUTO, "gradient_accumulation_steps": None}, "gradient_accumulation_steps=4"
    ),
    "a config optimizer without a scheduler": trainer(
        {**AUTO, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}},
        "lr_scheduler_type='cosine'",
    ),
    "SGD under the Trainer": trainer(AUTO, "optim='sgd'"),
    "SGD under Accelerate": accelerate(
        "DEEPSPEED", {"deepspeed_config": {"zero_stage": 2}}, optimizer="torch.optim.SGD"
    ),
    "offload under the Trainer": trainer({**AUTO, **zero(2, offload_optimizer=CPU)}),
    "offload under Accelerate": accelerate(
        "DEEPSPEED", {"deepspeed_config": {"zero_stage": 2, "offload_optimizer_device": "cpu"}}
    ),
    "auto prefetch at stage 2": trainer({**AUTO, **zero(2, stage3_prefetch_bucket_size="auto")}),
    "FSDP keys without a prefix": accelerate(
        "FSDP", {"fsdp_config": {"auto_wrap_policy": "SIZE_BASED_WRAP", "version": 2}}
    ),
    "FSDP keys with a prefix": trainer(
        None, "fsdp=True, fsdp_config={'fsdp_version': 2, 'fsdp_cpu_offload': True}"
    ),
    "zero3_init_flag beside a JSON": {
        **accelerate(
            "DEEPSPEED",
            {"deepspeed_config": {"deepspeed_config_file": "ds.json", "zero3_init_flag": True}},
        ),
        "ds.json": {**AUTO, **zero(3)},
    },
    "the Trainer's older spellings": trainer(
        None, "fsdp='full_shard auto_wrap', gradient_checkpointing=True"
    ),
    "torchrun with no address": torch_loop("model = DDP(net); optimizer = AdamW(net.parameters())"),
}


@pytest.mark.parametrize("files", VALID.values(), ids=VALID)
def test_no_error_or_warning_is_reported(check, files):
    report = check(files, gpus=2)
    assert (found(report), report.unchecked) == ([], [])
    assert {name for name in files if "ckpt" not in name} == set(report.files)
