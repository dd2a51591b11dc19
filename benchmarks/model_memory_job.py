"""The job that model_memory.py measures: a plain training loop, with each engine's defaults.

The whole model is built on the GPU and then wrapped, except under ZeRO-3, which builds it under
`zero.Init`. The allocator's cache is emptied after that set-up, and never again. The gradients are
clipped at 1. Without DeepSpeed, the optimizer is created after the wrap.
"""

import contextlib
import gc
import resource
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from model_configs import CONFIGS
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.integrations import HfDeepSpeedConfig

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit

PACKAGES = ("torch", "transformers", "deepspeed", "peft")
MODELS = {name: transformers.AutoConfig.for_model(**each) for name, each in CONFIGS.items()}


def new_model(row, device):
    config = MODELS[row.model]
    config.use_cache = False
    auto = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    is_half = row.precision == "bf16-true" or row.strategy.startswith("zero")
    dtype = torch.bfloat16 if is_half else torch.float32
    # Under ZeRO-3, `from_config` enters `zero.Init`, which chooses the device.
    with contextlib.nullcontext() if row.strategy == "zero3" else device:
        model = auto.from_config(config, dtype=dtype, attn_implementation=row.attention)
    blocks = {type(m) for m in model.modules() if type(m).__name__ in model._no_split_modules}
    if row.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if row.lora:
        # The adapter has the dtype of the model, as FSDP requires.
        adapter = peft.LoraConfig(r=row.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    return model.train(), blocks


def new_optimizer(model, row):
    trainable = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.AdamW(trainable, 1e-5, **{row.adamw: True})


def deepspeed_config(row):
    zero = {"stage": int(row.strategy[-1])}
    if row.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if row.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": row.micro_batch,
        "gradient_accumulation_steps": row.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }


class DeepSpeedJob:
    def __init__(self, model, row):
        self.engine, *_ = deepspeed.initialize(
            model=model, optimizer=new_optimizer(model, row), config=deepspeed_config(row)
        )

    def step(self, batches):
        for tokens in batches:
            self.engine.backward(self.engine(input_ids=tokens, labels=tokens).loss)
            self.engine.step()

    def save(self, folder):
        self.engine.save_checkpoint(folder)


class TorchJob:
    def __init__(self, model, blocks, row, device):
        self.row, self.device, self.module = row, device, model
        self.half = torch.bfloat16 if row.precision == "bf16-mixed" else None
        self.model = self.wrap(model, blocks)
        self.optimizer = new_optimizer(self.model, row)

    def wrap(self, model, blocks):
        row, offloads = self.row, self.row.offload == "all"
        if row.strategy == "ddp":
            return DistributedDataParallel(model) if row.ranks > 1 else model
        if row.strategy == "fsdp1":
            return fsdp.FullyShardedDataParallel(
                model,
                auto_wrap_policy=ModuleWrapPolicy(blocks),
                mixed_precision=fsdp.MixedPrecision(self.half),
                cpu_offload=fsdp.CPUOffload(offloads),
                device_id=self.device,
                use_orig_params=True,
            )
        options = {
            "mesh": init_device_mesh(self.device.type, (row.ranks,)),
            "mp_policy": fsdp.MixedPrecisionPolicy(self.half),
            "offload_policy": fsdp.CPUOffloadPolicy() if offloads else fsdp.OffloadPolicy(),
        }
        for unit in [*(each for each in model.modules() if type(each) in blocks), model]:
            fsdp.fully_shard(unit, **options)
        return model

    def step(self, batches):
        for tokens in batches:
            with torch.autocast(self.device.type, self.half, self.half is not None):
                loss = self.model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        if self.row.strategy == "fsdp1":
            self.model.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder):
        """Save the weights, or only the adapter's, and the optimizer. FSDP saves its shards."""
        if self.row.strategy != "ddp":
            model, optimizer = get_state_dict(self.model, self.optimizer)
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)
        elif dist.get_rank() == 0:
            self.module.save_pretrained(folder)
            torch.save(self.optimizer.state_dict(), folder / "optimizer.pt")


@contextlib.contextmanager
def phase(name, results):
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.synchronize()
    results[f"{name}_allocated_mib"] = torch.cuda.max_memory_allocated() >> 20
    results[f"{name}_reserved_mib"] = torch.cuda.max_memory_reserved() >> 20


def set_up(row, device, results):
    is_zero = row.strategy.startswith("zero")
    if is_zero:
        deepspeed.init_distributed()
    # Transformers looks for this object through a weak reference.
    _kept = HfDeepSpeedConfig(deepspeed_config(row)) if is_zero else None
    model, blocks = new_model(row, device)
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
    results["parameters"] = sum(size for size, _ in sizes)
    results["trainable"] = sum(size for size, is_trained in sizes if is_trained)
    return DeepSpeedJob(model, row) if is_zero else TorchJob(model, blocks, row, device)


def run(settings, kind, folder):
    row, results, checkpoint = SimpleNamespace(**settings), {}, Path(folder, "checkpoint")
    world = World.join(kind, f"{folder}/store" if row.backend == "nccl" else None)
    if row.backend == "fake":
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=row.ranks)
    torch.manual_seed(0)
    with phase("setup", results):
        job = set_up(row, world.device, results)
    gc.collect()
    torch.cuda.empty_cache()
    shape = row.accumulation, row.micro_batch, row.sequence
    for name, steps in (("first_step", 1), ("later_steps", 2)):
        with phase(name, results):
            for _ in range(steps):
                job.step(torch.randint(MODELS[row.model].vocab_size, shape, device=world.device))
    results["between_steps_allocated_mib"] = torch.cuda.memory_allocated() >> 20
    if row.saves:
        with phase("save", results):
            job.save(checkpoint)
        world.barrier()
        files = (each for each in checkpoint.rglob("*") if each.is_file())
        results["checkpoint_bytes"] = sum(each.stat().st_size for each in files)
    emit(
        "result",
        **results,
        allocator_retries=torch.cuda.memory_stats()["num_alloc_retries"],
        host_peak_mib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        gpu=torch.cuda.get_device_name(),
        versions=", ".join(f"{name} {version(name)}" for name in PACKAGES),
    )
    world.leave()
