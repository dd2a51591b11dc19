"""Small real jobs for each framework and engine, whose memory `estimate` must predict."""

import json
from typing import NamedTuple

LLAMA = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 4},
    **{"hidden_size": 256, "intermediate_size": 768, "vocab_size": 4096},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False},
}
CONFIGS = {
    "llama": LLAMA,
    "tied": LLAMA | {"tie_word_embeddings": True},
    "mixtral": LLAMA
    | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4},
    "t5": {
        **{"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "num_layers": 2},
        **{"d_model": 256, "d_ff": 768, "num_heads": 4, "vocab_size": 4096, "dropout_rate": 0.0},
        "decoder_start_token_id": 0,
    },
}
STEPS = 3


class Case(NamedTuple):
    framework: str
    strategy: str
    precision: str = "fp32"
    model: str = "llama"
    batch: int = 1
    length: int = 16
    accumulation: int = 1
    checkpointing: bool = False
    attention: str = "sdpa"
    lora: bool = False
    targets: str = "all-linear"
    # Whether FSDP saves shards, or ZeRO-3 no gathered weights.
    saves_shards: bool = False
    # Keys for `zero_optimization`.
    zero: tuple = ()
    ranks: int = 2
    shard_ranks: int = 0

    def __str__(self):
        defaults = self._field_defaults
        changed = (f"{key}={v}" for key, v in self._asdict().items() if v != defaults.get(key, v))
        return "-".join((self.framework, self.strategy, *changed)).replace(" ", "")


_START = """\
import torch
from torch.utils.data import DataLoader
from transformers import {loader}


def load():
    model = {loader}.from_pretrained(
        "model", dtype=torch.{dtype}, attn_implementation="{attention}"
    )
    model.config.use_cache = False
    model.train()
    if {checkpointing}:
        model.gradient_checkpointing_enable(dict(use_reentrant=False))
    if {lora}:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=32, target_modules={targets!r}))
    return model


rows = torch.randint(5, 4096, (64, {length}))
data = [dict(input_ids=row, labels=row) for row in rows]
"""
_TRANSFORMERS = """
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "out", per_device_train_batch_size={batch}, gradient_accumulation_steps={accumulation},
    max_steps={steps}, save_steps={steps}, bf16={is_mixed}, use_cpu=True, report_to="none", {engine}
)
Trainer(load(), arguments, train_dataset=data).train()
"""
_LIGHTNING = """
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = load()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


trainer = L.Trainer(
    devices={ranks}, strategy={engine}, precision="{lightning_precision}", max_steps={steps},
    accumulate_grad_batches={accumulation}, logger=False, enable_progress_bar=False,
    callbacks=[ModelCheckpoint("out", every_n_train_steps={steps})],
)
trainer.fit(Net(), DataLoader(data, batch_size={batch}))
"""
_DEEPSPEED = """
import deepspeed

model = load()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused={offloads})
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config="ds_config.json")
for batch, _ in zip(DataLoader(data, batch_size={batch}), range({steps} * {accumulation})):
    outputs = engine(**batch)
    engine.backward(outputs.loss)
    engine.step()
engine.save_checkpoint("out")
"""
_TORCH = """
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

dist.init_process_group("gloo")
model = load()
{engine}
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
for batch, _ in zip(DataLoader(data, batch_size={batch}), range({steps})):
    {forward}
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
weights, state = get_state_dict(model, optimizer)
dcp.save(dict(weights=weights, state=state), checkpoint_id="out")
"""
_SCRIPTS = {
    "transformers": _TRANSFORMERS,
    "lightning": _LIGHTNING,
    "deepspeed": _DEEPSPEED,
    "torch": _TORCH,
}


def files_of(case):
    is_mixed = case.precision == "bf16"
    forward = "outputs = model(**batch)"
    if is_mixed and case.strategy == "ddp":
        forward = f'with torch.autocast("cpu", dtype=torch.bfloat16):\n        {forward}'
    is_half = case.precision == "bf16-true" or (is_mixed and case.lora)
    script = (_START + _SCRIPTS[case.framework]).format(
        **case._asdict(),
        loader="AutoModelForSeq2SeqLM" if case.model == "t5" else "AutoModelForCausalLM",
        dtype="bfloat16" if is_half else "float32",
        steps=STEPS,
        is_mixed=is_mixed,
        # The temporary copies of another kernel would peak on the host when the GPU does not.
        offloads="offload_optimizer" in dict(case.zero) or None,
        lightning_precision={"fp32": "32-true", "bf16": "bf16-mixed"}.get(
            case.precision, "bf16-true"
        ),
        engine=_engine(case),
        forward=forward,
    )
    files = {"train.py": script, "run.sh": f"torchrun --nproc-per-node {case.ranks} train.py\n"}
    files["model/config.json"] = CONFIGS[case.model]
    return files | {"ds_config.json": _deepspeed_config(case)}


def _deepspeed_config(case):
    # The default buckets are many times larger than the model.
    zero = {"stage": int(case.strategy[-1]) if "zero" in case.strategy else 0}
    zero |= {"reduce_bucket_size": 500_000, "stage3_prefetch_bucket_size": 200_000}
    zero |= {"stage3_max_live_parameters": 1_500_000, "stage3_max_reuse_distance": 1_500_000}
    zero |= {"stage3_param_persistence_threshold": 10_000}
    zero |= {"stage3_gather_16bit_weights_on_model_save": not case.saves_shards}
    config = {"zero_optimization": zero | dict(case.zero), "zero_force_ds_cpu_optimizer": False}
    config |= {"train_micro_batch_size_per_gpu": case.batch, "gradient_clipping": 1.0}
    config["bf16"] = {"enabled": case.precision != "fp32"}
    if case.framework != "lightning":
        config["gradient_accumulation_steps"] = case.accumulation
    return json.dumps(config, indent=1)


def _engine(case):
    is_mixed, state = case.precision == "bf16", "sharded" if case.saves_shards else "full"
    if case.framework == "transformers" and "fsdp" in case.strategy:
        options = {
            "version": int(case.strategy[-1]),
            "state_dict_type": f"{state.upper()}_STATE_DICT",
        }
        # It needs a GPU.
        options["sync_module_states"] = False
        return f"fsdp=True, fsdp_config={options}"
    if case.framework == "transformers":
        return 'deepspeed="ds_config.json"' * ("zero" in case.strategy)
    if case.framework == "lightning":
        fsdp = f'FSDPStrategy(auto_wrap_policy={{LlamaDecoderLayer}}, state_dict_type="{state}")'
        others = {"ddp": '"ddp"', "fsdp1": fsdp}
        return others.get(case.strategy, 'DeepSpeedStrategy(config="ds_config.json")')
    if case.strategy == "fsdp1":
        policy = "mixed_precision=MixedPrecision(param_dtype=torch.bfloat16), " * is_mixed
        wrap = "auto_wrap_policy=ModuleWrapPolicy({LlamaDecoderLayer})"
        return f"model = FullyShardedDataParallel(model, {wrap}, {policy}use_orig_params=True)"
    if case.strategy == "fsdp2":
        mesh = f'init_device_mesh("cpu", ({case.ranks},))'
        if case.shard_ranks:
            shape = case.ranks // case.shard_ranks, case.shard_ranks
            mesh = f'init_device_mesh("cpu", {shape}, mesh_dim_names=("replicate", "shard"))'
        policy = ", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)" * is_mixed
        return (
            f"mesh = {mesh}\nfor block in model.model.layers:\n"
            f"    fully_shard(block, mesh=mesh{policy})\nfully_shard(model, mesh=mesh{policy})"
        )
    return "model = DistributedDataParallel(model)"
