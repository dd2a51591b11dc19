"""A Lightning model and helpers, shared by the rule examples."""

import deepspeed
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Toy(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(8, 8)

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch).float().square().mean()

    def train_dataloader(self):
        return DataLoader(torch.randn(160, 8), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(model, **settings):
    """Train for one epoch on two devices, and print the settings that took effect."""
    trainer = L.Trainer(
        **{"devices": 2, "max_epochs": 1, "logger": False, "enable_progress_bar": False, **settings}
    )
    trainer.fit(model)
    print("ranks:", trainer.world_size)
    for optimizer in trainer.optimizers:
        print("lr:", optimizer.param_groups[0]["lr"])
    print("weights:", model.net.weight.dtype)
    if isinstance(trainer.model, deepspeed.DeepSpeedEngine):
        print("stage:", int(trainer.model.zero_optimization_stage()))
        print("skipped steps:", trainer.model.skipped_steps)
        print("clipping:", float(trainer.model.gradient_clipping()))
    return trainer


def initialize(config):
    """Initialize DeepSpeed without Lightning, and print the clipping that took effect."""
    net = nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(net.parameters())
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
    print("clipping:", engine.gradient_clipping())
