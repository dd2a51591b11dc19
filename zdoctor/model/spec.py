"""The parts of a `Setup` that describe the pretrained model, its adapter, the data and saving.

`make generate` writes these classes into docs/setup-reference.md.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Value

Checkpointing = Literal["off", "reentrant", "non-reentrant"]
# In `Setup.trainer_arguments`, the value of an argument that is the very object passed as `model`.
SAME_AS_MODEL = "<model>"


class AdapterSpec(NamedTuple):
    """A PEFT adapter, such as LoRA."""

    # The name of the PEFT config class without "Config", in lower case, such as "lora" or "ia3".
    method: Value[str]
    # The rank, `r`.
    rank: Value[int]
    # `target_modules`: names, or one string, which is a regular expression or "all-linear". Absent
    # if PEFT chooses them by the model's type.
    targets: Value[tuple[str, ...] | str]
    # The modules that are trained in full and saved with the adapter.
    modules_to_save: Value[tuple[str, ...]]
    # False for a saved adapter that is loaded without `is_trainable=True`.
    is_trainable: Value[bool]
    # All arguments of the PEFT config.
    options: Settings


class ModelSpec(NamedTuple):
    """The Transformers model that the job trains. Every field is absent for any other model."""

    # The name on the Hugging Face Hub, or the folder.
    name: Value[str] = ABSENT
    # The Transformers class that loads it, such as "AutoModelForCausalLM". Unknown for a subclass.
    loader: Value[str] = ABSENT
    # The other arguments of `from_pretrained`.
    options: Settings = Settings()
    # The top-level keys of its `config.json`, from the folder or from the Hugging Face cache.
    config: Settings = Settings()
    # The dtype of the weights, such as "bfloat16".
    dtype: Value[str] = ABSENT
    # "4bit" or "8bit" for bitsandbytes, or the name of another method, such as "gptq".
    quantization: Value[str] = ABSENT
    # The dtype in which 4-bit weights are packed: `bnb_4bit_quant_storage`.
    quantization_storage: Value[str] = ABSENT
    # `attn_implementation`. Absent if Transformers chooses it.
    attention: Value[str] = ABSENT
    # The installed package that provides it: "flash-attn", or "kernels", which downloads a kernel.
    # Absent if none does or none is needed, and unknown if the job runs in another environment.
    attention_package: Value[str] = ABSENT
    # The greatest number of tokens in a sample.
    sequence_length: Value[int] = ABSENT
    # Whether every call of a tokenizer that has a `max_length` pads to it.
    pads_to_length: bool = False
    # The adapter, located where it is attached.
    adapter: Value[AdapterSpec] = ABSENT
    # The kind of gradient checkpointing.
    gradient_checkpointing: Value[Checkpointing] = ABSENT
    # True if the code makes the output of the input embeddings require gradients.
    inputs_require_grad: Value[bool] = ABSENT
    # True if `resize_token_embeddings` is called.
    embeddings_resized: Value[bool] = ABSENT
    # The generation config: `generation_config.json`, and what the code assigns.
    generation: Settings = Settings()


class DataSpec(NamedTuple):
    """The datasets, collator and tokenizer that a Transformers Trainer is given."""

    # Whether the training set is streamed, and so has no length.
    is_streamed: Value[bool] = ABSENT
    # Returns an upper bound on the number of training samples. It reads the dataset's files.
    count_samples: Callable[[], Value[int]] = lambda: ABSENT
    # Whether the Trainer is given an `eval_dataset`.
    has_evaluation_set: Value[bool] = ABSENT
    # The names of the evaluation sets, if they are a dict, or () for a single set.
    evaluation_sets: Value[tuple[str, ...]] = ABSENT
    # The keys that `compute_metrics` returns. Absent if there is no such function.
    metrics: Value[tuple[str, ...]] = ABSENT
    # The package and class of `data_collator`, such as "transformers.DataCollatorForSeq2Seq", or
    # the bare name of the user's own class or function.
    collator: Value[str] = ABSENT
    # The arguments of that class.
    collator_options: Settings = Settings()
    # True if the code makes the end-of-text token the padding token.
    pads_with_eos: Value[bool] = ABSENT
    # The tokens that the code adds to the tokenizer, other than a padding token.
    added_tokens: Value[tuple[str, ...]] = ABSENT
    # Returns the number of tokens that the tokenizer ends up with, located where some are added.
    # It reads `tokenizer.json`, and is absent if the code adds none.
    count_tokens: Callable[[], Value[int]] = lambda: ABSENT


class SaveSpec(NamedTuple):
    """When and where checkpoints are saved. A hand-written loop has only the first two fields."""

    # "steps", "epoch", "best" (after an evaluation that improves the metric), "time" or "no".
    strategy: Value[str] = ABSENT
    # The steps or epochs between checkpoints. Below 1, it is a fraction of the run's steps.
    interval: Value[float] = ABSENT
    # The number of checkpoints that are kept. Absent if all are.
    kept: Value[int] = ABSENT
    # True if checkpoints leave out the optimizer's state.
    weights_only: Value[bool] = ABSENT
    # The folder that they are written to.
    folder: Value[str] = ABSENT


class LoopSpec(NamedTuple):
    """A hand-written training loop. A field is absent unless the loop's code shows it."""

    # The number of passes over the DataLoader.
    epochs: Value[int] = ABSENT
    # The number of optimizer steps at which the loop ends.
    steps: Value[int] = ABSENT
    # The number of backward passes for each call of the optimizer's `step`.
    accumulation: Value[int] = ABSENT
