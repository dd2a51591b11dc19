"""`Job`: the settings that decide how much memory a training job takes.

The defaults describe a plain torch loop with the engine's own defaults.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

PRECISIONS = ("fp32", "bf16", "fp16", "bf16-true", "fp16-true")
HALF, FULL = 2, 4
_ENGINE_TITLES = {"ddp": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2"}
# Keyword arguments, in a form that can be hashed.
Options = tuple[tuple[str, object], ...]
Checkpointing = Literal["off", "full", "selective"]


class Model(NamedTuple):
    """Where the model comes from."""

    # A name on the Hub, a folder, or "module:factory".
    name: str = ""
    # The Transformers class that loads it. If empty, `config.json` decides.
    loader: str = ""
    # The other arguments of `from_pretrained`, of which some change the config.
    options: Options = ()
    is_factory: bool = False
    may_run_remote_code: bool = False


class Adapter(NamedTuple):
    """A PEFT adapter."""

    # The name of the config class without "Config", in lower case.
    method: str = "lora"
    options: Options = ()
    # False where the framework casts the adapter to the dtype of the model.
    is_fp32: bool = True
    # Whether it is cast to the model's dtype if the model is created in ZeRO-3's shards. Any other
    # model is cast as a whole by DeepSpeed.
    is_cast_in_zero3: bool = False


class Quantization(NamedTuple):
    """How the frozen linear layers are stored."""

    bits: int
    # Whether the scales of 4-bit weights are quantized too.
    is_nested: bool = False
    # Whether `prepare_model_for_kbit_training` casts the other weights to fp32.
    upcasts_rest: bool = False
    # Whether the weights are packed in a float dtype, without which FSDP cannot shard them.
    is_shardable: bool = True
    # Whether FSDP's efficient loading moves each weight back to the host, as in Transformers 4.
    returns_to_host: bool = False


class Fsdp(NamedTuple):
    """The options of FSDP1 or FSDP2."""

    # The GPUs that share one copy of the model. 0 is all of them.
    shard_gpus: int = 0
    reshards: bool = True
    wraps_blocks: bool = True
    # The classes of the units, or their least size. With neither, they are the model's blocks.
    classes: tuple[str, ...] = ()
    min_parameters: int = 0
    # Whether the embedding and the output layer are units of their own, and not in the root.
    splits_root: bool = False
    # Whether mixed precision gathers the parameters, and reduces the gradients, in half precision.
    gathers_half: bool = True
    reduces_half: bool = True
    # Whether autocast is on as well.
    autocasts: bool = False
    # False if gradients are accumulated under `no_sync`, and so are not sharded until the step.
    reduces_each_batch: bool = True
    gathers_checkpoint: bool = False
    # Whether a full state dict stays on every GPU, instead of going to the host of rank 0.
    gathers_on_gpu: bool = False


class Zero(NamedTuple):
    """The keys of `zero_optimization`, in elements. None is the "auto" of Transformers."""

    reduce_bucket_size: int | None = 500_000_000
    stage3_prefetch_bucket_size: int | None = 50_000_000
    stage3_param_persistence_threshold: int | None = 100_000
    stage3_max_live_parameters: int = 1_000_000_000
    stage3_max_reuse_distance: int = 1_000_000_000
    sub_group_size: int = 1_000_000_000
    zero_hpz_partition_size: int = 1
    overlap_comm: bool = False
    stage3_gather_16bit_weights_on_model_save: bool = False

    def for_hidden_size(self, hidden: int) -> Zero:
        """Fill in the "auto" values as Transformers and Accelerate do."""
        sizes = (hidden * hidden, int(0.9 * hidden * hidden), 10 * hidden)
        bucket, prefetch, threshold = (
            size if stated is None else stated for stated, size in zip(self, sizes, strict=False)
        )
        return Zero(bucket, prefetch, threshold, *self[3:])


class Saving(NamedTuple):
    """What the job saves."""

    weights_only: bool = False
    # How many checkpoints are kept, or None if all are and their number is not known.
    kept: int | None = 1
    # Whether an old checkpoint is deleted, which happens only after the new one is written.
    rotates: bool = False
    folder: str | None = None


class Job(NamedTuple):
    """One training job, as far as its memory is concerned."""

    model: Model = Model()
    # A `Setup.framework`. It decides how the model is loaded and saved.
    framework: str = "torch"
    strategy: str = "ddp"
    gpus: int = 1
    gpus_per_node: int = 1
    precision: str = "fp32"
    # The bytes of one weight as it is loaded, or None for those of the saved weights.
    weight_bytes: int | None = None
    adapter: Adapter | None = None
    quantization: Quantization | None = None
    optimizer: str = "adamw"

    micro_batch: int = 1
    accumulation: int = 1
    # The sequences that one sample stands for: two for a chosen and a rejected answer.
    sequences_per_sample: int = 1
    sequence_length: int | None = None
    # The length of a decoder's labels, if it differs from that of the encoder's input.
    target_length: int | None = None
    # The micro-batch of evaluation. 0 means no evaluation, and None the one of training.
    evaluation_batch: int | None = None
    checkpointing: Checkpointing = "off"
    attention: Literal["sdpa", "flash", "eager"] = "sdpa"
    # Whether the loss is computed without the logits of the whole batch.
    fuses_loss: bool = False
    # Whether the loop holds the model's outputs during the backward pass.
    keeps_outputs: bool = False
    has_reference_model: bool = False

    fsdp: Fsdp = Fsdp()
    zero: Zero = Zero()
    ddp_shares_buckets: bool = False
    offloads_optimizer: bool = False
    offloads_parameters: bool = False
    offloads_to_disk: bool = False
    # Where the whole model is before it is sharded: in the host memory of every rank or of one rank
    # of a node, on every GPU, or nowhere.
    loads: Literal["every-rank", "one-rank", "gpu", "sharded"] = "every-rank"
    has_expandable_segments: bool = False
    # Whether the script calls `torch.distributed.checkpoint`, which saves tied weights twice.
    saves_with_dcp: bool = False
    saving: Saving = Saving()

    @property
    def stage(self) -> int | None:
        """The ZeRO stage, or None for an engine of torch."""
        return int(self.strategy[-1]) if self.strategy.startswith("zero") else None

    @property
    def is_fsdp(self) -> bool:
        return self.strategy.startswith("fsdp")

    @property
    def engine_title(self) -> str:
        return _ENGINE_TITLES.get(self.strategy, f"ZeRO-{self.stage}")

    @property
    def shards(self) -> int:
        """The number of GPUs over which the engine splits what it shards."""
        if self.is_fsdp:
            return min(self.fsdp.shard_gpus or self.gpus, self.gpus)
        return self.gpus if self.stage else 1

    @property
    def uses_accelerate(self) -> bool:
        return self.framework in ("transformers", "accelerate")
