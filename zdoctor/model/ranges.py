"""The values with which a job can train, for the settings that fixes write and advice quotes."""

import math

_RATES = ("lr", "learning_rate", "warmup_max_lr", "cycle_max_lr")
_COUNTS = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "accumulate_grad_batches", "num_nodes"),
    *("total_num_steps", "warmup_num_steps"),
    # The names in the table of effective settings.
    *("micro_batch", "accumulation", "global_batch"),
)
_NOT_NEGATIVE = (
    *("gradient_clipping", "max_grad_norm", "gradient_clip_val", "weight_decay", "warmup_steps"),
    *("eps", "adam_epsilon", "loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis"),
    *("initial_scale_power", "allgather_bucket_size", "reduce_bucket_size", "sub_group_size"),
)
# Hydra's mark for a value that has yet to be given.
_MISSING = "???"


def is_usable(key: str, value: object) -> bool:
    """Return False if `value` is out of range for `key`, or is a placeholder such as a rate of 0.

    `key` may be dotted. "auto" is usable, since whether anything fills it in is a separate rule.
    """
    name = key.rpartition(".")[2]
    if value == _MISSING or (isinstance(value, float) and not math.isfinite(value)):
        return False
    if value == "auto" or name not in (*_RATES, *_COUNTS, *_NOT_NEGATIVE, "stage"):
        return True
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if name in _COUNTS:
        return value >= 1 and value == int(value)
    if name == "stage":
        return value in range(4)
    return value > 0 if name in _RATES else value >= 0
