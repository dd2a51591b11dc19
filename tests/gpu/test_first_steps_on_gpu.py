"""Preflight's watch over half-precision jobs, on two NCCL ranks that share one GPU."""

import pytest
import torch

import zdoctor

RANKS = {"gpus": 2, "share_gpu": True}
STEPS = 10
ZERO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}
ENGINES = {
    "ddp": {},
    "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1}},
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "zero2": {"deepspeed": {**ZERO, "zero_optimization": {"stage": 2}}},
    "zero3": {"deepspeed": {**ZERO, "zero_optimization": {"stage": 3}}},
}
NO_FAULT = "the first steps showed no fault"


def findings_of(start, preflight):
    """Run the job, and return its errors and warnings, and those of zdoctor's own code."""
    start()
    found = [each.rule for each in preflight.report.findings if each.severity != "note"]
    return found + [e.reason for e in preflight.report.unchecked if "zdoctor raised" in e.reason]


def fit(strategy, precision, drifts=False):
    import lightning as L
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from zdoctor.lightning import Preflight

    class OneGpuPerNode(LightningEnvironment):
        def node_rank(self):
            return torch.distributed.get_rank()

    class Autoencoder(L.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(16, 64), torch.nn.LayerNorm(64), torch.nn.GELU()
            self.net = torch.nn.Sequential(*layers, torch.nn.Linear(64, 16))

        def training_step(self, batch, batch_idx):
            return (self.net(batch) - batch).float().square().mean()

        def on_train_batch_start(self, *_):
            if drifts:
                self.net[0].bias.detach().add_(self.global_rank)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

    L.seed_everything(1)
    preflight = Preflight("never")
    trainer = L.Trainer(
        devices=1,
        num_nodes=2,
        plugins=[OneGpuPerNode()],
        strategy=strategy,
        precision=precision,
        max_steps=STEPS,
        accumulate_grad_batches=1 if "deepspeed" in strategy else 2,
        callbacks=[preflight],
        logger=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(torch.randn(512, 16), batch_size=8)
    return findings_of(lambda: trainer.fit(Autoencoder(), loader), preflight)


def train(settings, has_adapter=False, shift=0):
    import transformers

    from zdoctor.transformers import Preflight

    arguments = transformers.TrainingArguments(
        "out",
        max_steps=STEPS,
        warmup_steps=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if has_adapter:
        import peft

        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids.roll(-shift)} for ids in torch.randint(64, (512, 32))]
    preflight = Preflight("never")
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[preflight])
    return findings_of(trainer.train, preflight)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"])
def test_a_healthy_lightning_job_has_no_finding(strategy, capsys):
    found = zdoctor.run_on_ranks(
        lambda: [fit(strategy, precision) for precision in ("bf16-mixed", "16-mixed")], **RANKS
    )
    output = capsys.readouterr().out
    assert (found, output.count(NO_FAULT)) == ([[[], []]] * 2, 2), output


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_healthy_transformers_job_has_no_finding(engine, precision, capsys):
    found = zdoctor.run_on_ranks(train, {**ENGINES[engine], precision: True}, **RANKS)
    output = capsys.readouterr().out
    assert (found, NO_FAULT in output) == ([[], []], True), output


def test_a_healthy_lora_job_has_no_finding(capsys):
    found = zdoctor.run_on_ranks(train, {"bf16": True, "learning_rate": 2e-4}, True, **RANKS)
    output = capsys.readouterr().out
    assert (found, NO_FAULT in output) == ([[], []], True), output


def test_replicas_that_diverge_are_found():
    for found in zdoctor.run_on_ranks(fit, "ddp", "bf16-mixed", True, **RANKS):
        assert "replicas-diverge" in found


def test_labels_that_are_shifted_twice_are_found():
    found = zdoctor.run_on_ranks(train, {"fp16": True}, False, 1, **RANKS)
    assert found == [["labels-shifted-twice"]] * 2
