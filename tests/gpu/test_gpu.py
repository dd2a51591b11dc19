"""The trainer, the probe and Preflight on two NCCL ranks that share one GPU."""

import pytest
import torch
from support import faulty
from training import CONFIG, bare_loop, train_along, trainer

import zdoctor
from zdoctor.launch import supervisor
from zdoctor.model.train_config import OffloadSettings


def test_resuming_across_engines_and_world_sizes_keeps_the_loss_curve(tmp_path):
    route = "ddp:1 zero3:2 fsdp2:2 zero2:1 fsdp1:2 zero1:2"
    with trainer(tmp_path / "logs", on_gpu=True) as on_ranks:
        losses = train_along(on_ranks, tmp_path / "run", route, CONFIG)
    assert losses == pytest.approx(bare_loop(CONFIG, 12), abs=1e-4)


def test_cpu_offload_keeps_the_loss_curve(tmp_path):
    job = type(CONFIG)(**{**vars(CONFIG), "offload": OffloadSettings(True, True)})
    with trainer(tmp_path / "logs", on_gpu=True) as on_ranks:
        losses = train_along(on_ranks, tmp_path / "run", "zero3:2 zero3:2 zero3:1", job)
    assert losses == pytest.approx(bare_loop(CONFIG, 6), abs=1e-4)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("runs-out-of-memory", "CUDA out of memory"), ("killed", "signal 9"), ("hangs", "in hangs")],
)
def test_the_failing_rank_is_blamed_instead_of_the_waiting_rank(fault, expected, monkeypatch):
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_S", 5.0)
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_STEPS", 2)
    for name, value in faulty(fault).items():
        monkeypatch.setenv(name, value)
    report = zdoctor.probe(gpus=2, share_gpu=True, strategy="ddp", log_dir=".")
    finished = report.runs[0].checks[0]
    assert (finished.status, finished.ranks) == ("fail", (1,))
    assert expected in finished.detail
    assert "shared one GPU" in report.to_text()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
def test_preflight_keeps_the_loss_curve_and_stops_all_ranks_on_cuda(strategy):
    def fit(with_preflight, state):
        import lightning as L
        from lightning.pytorch.plugins.environments import LightningEnvironment

        from zdoctor.lightning import Preflight

        class OneGpuPerNode(LightningEnvironment):
            """Treats each rank as a separate node with one GPU."""

            def node_rank(self):
                return torch.distributed.get_rank()

        class StatefulCallback(L.Callback):
            def state_dict(self):
                return {"noise": torch.rand(1, device="cuda"), "state": state}

        class Noisy(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())

            def training_step(self, batch, batch_idx):
                losses.append((self.net(batch) - batch).square().mean())
                return losses[-1]

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), lr=0.01)

        L.seed_everything(1)
        losses, callbacks = [], [StatefulCallback(), *[Preflight()] * with_preflight]
        placement = {
            "devices": 1,
            "num_nodes": 2,
            "strategy": strategy,
            "plugins": [OneGpuPerNode()],
        }
        trainer = L.Trainer(max_steps=5, logger=False, callbacks=callbacks, **placement)
        try:
            trainer.fit(Noisy(), torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4))
        except zdoctor.PreflightError as error:
            return len(losses), error.report.findings[0].rule
        return [loss.item() for loss in losses]

    def three_fits():
        return fit(False, 1), fit(True, 1), fit(True, lambda: 0)

    for plain, checked, stopped in zdoctor.run_on_ranks(three_fits, gpus=2, share_gpu=True):
        assert len(plain) == 5
        assert checked == plain
        assert stopped == (0, "checkpoint-state-unpicklable")
