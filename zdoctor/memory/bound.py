"""A lower bound on one rank's GPU memory, from formulas alone."""

from __future__ import annotations

from zdoctor.memory.dtypes import dtypes_of
from zdoctor.memory.job import FULL, HALF, Job
from zdoctor.memory.optimizers import OPTIMIZERS
from zdoctor.memory.shape import Shape


def lower_bound(job: Job, shape: Shape, saved_bytes: int, length: int) -> dict[str, int]:
    """Return by part what a rank must hold at one time, if its samples have `length` tokens.

    That is the more of two moments: the start of a backward pass, when there may be no gradients,
    and the optimizer step, when there are no activations. An adapter counts as nothing.
    """
    dtypes, count = dtypes_of(job, saved_bytes), shape.embeddings + shape.layer_parameters
    weights = count * dtypes.stored.of(not job.adapter)
    if job.quantization:
        # Fused experts are not quantized, but those of older versions are.
        linear = shape.layer_parameters * job.quantization.bits // 8
        weights = linear + shape.embeddings * dtypes.stored.frozen
    trainable = 0 if job.adapter else count
    element, optimizer = dtypes.stored.trainable, OPTIMIZERS[job.optimizer]
    state = 0 if optimizer.is_factored else sum(optimizer.state_sizes((trainable,), element))
    if job.stage:
        # ZeRO steps on fp32 weights, which are a copy unless the model is in fp32 itself.
        state = sum(optimizer.state_sizes((trainable,), FULL)) + trainable * FULL * (element < FULL)

    shards_weights, is_on_gpu = job.is_fsdp or job.stage == 3, not job.offloads_optimizer
    held = {
        "parameters": weights
        // (job.shards if shards_weights else 1)
        * (not job.offloads_parameters),
        "optimizer": state // job.shards * is_on_gpu,
    }
    gradients = trainable * element // job.shards * is_on_gpu
    if job.stage == 1 and not job.zero.overlap_comm:
        gradients = trainable * element
    computed = HALF if dtypes.autocasts else dtypes.computed.frozen
    activations = (
        job.micro_batch * job.sequences_per_sample * length * _per_token(job, shape, computed)
    )
    if activations > gradients:
        return held | {"activations": activations}
    return held | {"gradients": gradients}


def _per_token(job: Job, shape: Shape, element: int) -> int:
    """Return the bytes that the backward pass needs for each token."""
    # A layer keeps at least its input, attention's inputs and output, and the MLP's inner values.
    layer = shape.hidden + 2 * (shape.queries + shape.keys) + shape.mlp * (shape.mlp_matrices - 1)
    # The cross-entropy has its log-probabilities, their gradient and that of the logits at once.
    logits = 0 if job.fuses_loss else 3 * shape.vocabulary
    if job.checkpointing == "off":
        # The first layer may keep less, if nothing before it trains.
        return element * ((shape.layers - 1) * layer + logits)
    return element * (shape.layers * shape.hidden + max(logits, layer - shape.hidden))
