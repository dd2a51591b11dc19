"""Measure the step time of zdoctor, Lightning and Transformers as a ratio to a bare loop.

Each trainer alternates with the bare loop in the same processes, a few steps per turn, so system
noise affects both equally. The ratio is the median over the turns. A final turn counts the scalars
that a step reads from tensors, because on a GPU each read forces a host-device synchronization.

    python benchmarks/step_time.py [--cpu N | --gpus N] [--strategy a,b] [--fused] [--compile]

With --gpus, the model has GPT-2's layers and runs in bf16. Add --peak-tflops to report the MFU.
Set the TURNS environment variable below its default of 100 for a shorter run.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch
from bare_loop import new_model, new_optimizer, new_step

from zdoctor.environment import devices
from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.train_config import (
    STRATEGIES,
    DataSettings,
    ModelSettings,
    OptimizerSettings,
    TrainConfig,
)
from zdoctor.train import worker
from zdoctor.train.data import RandomWindowLoader
from zdoctor.train.launcher import new_supervisor
from zdoctor.train.user_code import UserCode

# Each rank imports this file again, so the number of turns is passed in the environment.
TURN_STEPS, WARM_TURNS, TURNS = 3, 2, int(os.environ.get("TURNS", 100))
STEPS = TURN_STEPS * (WARM_TURNS + TURNS + 1) + 1


class Turns:
    """Times alternating turns of a trainer and the bare loop.

    The trainer must call `tick` once per step. After every `TURN_STEPS` steps, `tick` runs the same
    number of steps of the bare loop.
    """

    def __init__(self, job, world):
        self.job, self.world, self.ticks = job, world, 0
        self.trainer_s, self.bare_s = [], []

    def tick(self):
        turn, within = divmod(self.ticks, TURN_STEPS)
        self.ticks += 1
        if within:
            return
        if turn == 0:
            self.bare_step = new_step(self.job, self.world.device)
        elif turn <= WARM_TURNS + TURNS:
            self.trainer_s.append(self.lap())
            self.bare_turn()
            self.bare_s.append(self.lap())
        if turn == WARM_TURNS + TURNS:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            self.profile.start()
        elif turn > WARM_TURNS + TURNS:
            self.report()
        self.started = time.perf_counter()

    def bare_turn(self):
        for _ in range(TURN_STEPS):
            self.bare_step()

    def lap(self):
        """Wait for all ranks, and return the seconds per step since the previous lap."""
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        self.world.barrier()
        before, self.started = self.started, time.perf_counter()
        return (self.started - before) / TURN_STEPS

    def report(self):
        self.profile.stop()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as bare:
            self.bare_turn()
        reads = [
            sum(event.name == "aten::_local_scalar_dense" for event in profile.events())
            for profile in (self.profile, bare)
        ]
        pairs = [*zip(self.trainer_s, self.bare_s, strict=True)][WARM_TURNS:]
        ratios = [trainer / bare for trainer, bare in pairs]
        low, middle, high = statistics.quantiles(ratios)
        emit(
            "result",
            ratio=middle,
            # Half the width of the median's 95% confidence interval, as in a notched box plot.
            margin=1.57 * (high - low) / len(ratios) ** 0.5,
            step_s=statistics.median(trainer for trainer, _ in pairs),
            extra_reads=(reads[0] - reads[1]) / TURN_STEPS,
        )


def with_zdoctor(job, world, turns, output):
    local_batch = RandomWindowLoader.local_batch
    RandomWindowLoader.local_batch = lambda *arguments: turns.tick() or local_batch(*arguments)
    worker.train(job, UserCode(), world, output, range(1, STEPS + 1), save_last=False)


def with_lightning(job, world, turns, output):
    import lightning

    micro_batch, accumulation = job.split_batch(world.size)

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            loss = self.model(batch)
            self.log("loss", loss)
            return loss

        def on_train_batch_start(self, batch, index):
            if index % accumulation == 0:
                turns.tick()

        def configure_optimizers(self):
            return new_optimizer(self, job)

    module = Module()
    module.model = new_model(job)
    lightning.Trainer(
        accelerator=world.device.type,
        devices=world.size,
        strategy="ddp",
        precision="bf16-mixed" if job.precision == "bf16" else 32,
        max_steps=STEPS,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=1.0,
        logger=lightning.pytorch.loggers.CSVLogger(output),
        log_every_n_steps=1,
        enable_checkpointing=False,
    ).fit(module, torch.utils.data.DataLoader(random_bytes(job), micro_batch))


def with_transformers(job, world, turns, output):
    import transformers

    class Model(torch.nn.Module):
        def forward(self, tokens):
            return {"loss": self.model(tokens)}

    class Ticker(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            turns.tick()

    micro_batch, accumulation = job.split_batch(world.size)
    arguments = transformers.TrainingArguments(
        output,
        use_cpu=world.device.type == "cpu",
        ddp_backend=torch.distributed.get_backend(),
        ddp_find_unused_parameters=False,
        bf16=job.precision == "bf16",
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    model = Model()
    model.model = new_model(job)
    transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"tokens": row} for row in random_bytes(job)],
        callbacks=[Ticker()],
        optimizers=(new_optimizer(model, job), None),
    ).train()


def random_bytes(job):
    return torch.randint(256, (STEPS * job.data.global_batch, job.model.context + 1))


def in_rank(trainer, settings, kind, folder):
    # Lightning and Accelerate require these variables even if the process group already exists.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    job, world = TrainConfig.from_dict(settings), World.join(kind, f"{folder}/store")
    globals()[f"with_{trainer}"](job, world, Turns(job, world), Path(folder))
    world.leave()


def flops_per_token(model):
    """Return the FLOPs per token as in the PaLM paper: six per matmul parameter, plus attention."""
    parameters = 12 * model.layers * model.width**2 + 256 * model.width
    return 6 * parameters + 12 * model.layers * model.width * model.context


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cpu", type=int)
    parser.add_argument("--gpus", type=int)
    parser.add_argument("--strategy", default=",".join(STRATEGIES))
    parser.add_argument("--fused", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--peak-tflops", type=float, help="bf16 peak of one GPU (H100 SXM: 989)")
    options = parser.parse_args()
    chosen = devices.choose(options.gpus, None if options.gpus else options.cpu or 2)
    model, micro_batch = (
        (ModelSettings(12, 768, 12, 1024), 16)
        if options.gpus
        else (ModelSettings(4, 128, 4, 64), 4)
    )
    job = TrainConfig(
        precision="bf16" if options.gpus else "fp32",
        steps=STEPS,
        model=model,
        data=DataSettings(None, 2 * micro_batch * chosen.count, micro_batch),
        optimizer=OptimizerSettings(lr=1e-4, fused=options.fused),
        compile=options.compile,
    )
    strategies = options.strategy.split(",")
    rows = [("zdoctor", strategy) for strategy in strategies]
    # On CPU ranks, DDP is the only engine that both Lightning and Transformers support.
    rows += [("lightning", "ddp"), ("transformers", "ddp")] if "ddp" in strategies else []

    print(f"{chosen.description}; the target for zdoctor is a ratio of at most 1.03")
    print(f"{'':<20}{'ratio':<16}{'ms/step':<11}{'tokens/s':<11}{'extra reads':<13}MFU")
    with (
        tempfile.TemporaryDirectory() as logs,
        new_supervisor(chosen, Path(logs), strategies) as supervisor,
    ):
        for trainer, strategy in rows:
            call = {"trainer": trainer, "settings": asdict(replace(job, strategy=strategy))}
            call.update(kind=chosen.kind, folder=tempfile.mkdtemp(dir=logs))
            outcome = supervisor.run(trainer, "step_time:in_rank", call, chosen.count)
            if outcome.failure:
                raise SystemExit(outcome.logs[0].read_text()[-3000:])
            result = outcome.of_kind("result")[0]
            rate = job.data.global_batch * model.context / result["step_s"]
            peak = options.peak_tflops and options.peak_tflops * 1e12 * chosen.count
            print(
                f"{f'{trainer} {strategy}':<20}{result['ratio']:.3f} ± {result['margin']:<8.3f}"
                f"{result['step_s'] * 1e3:<11.1f}{rate:<11,.0f}{result['extra_reads']:<13.1f}"
                + (f"{rate * flops_per_token(model) / peak:.1%}" if peak else "-"),
                flush=True,
            )


if __name__ == "__main__":
    main()
