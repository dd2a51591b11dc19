"""Trains a small classifier to tell two spirals apart.

spirals.yaml names the model, data, loss and callback below by import path. `python spirals.py`
passes the same objects to `zdoctor.Trainer` instead.
"""

import math

import torch
from torch import nn

import zdoctor


def classifier(width=64):
    return nn.Sequential(
        nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    )


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(2, (count,), generator=generator)
    radius = 0.5 + 2 * torch.rand(count, generator=generator)
    angle = 2 * radius + math.pi * arm
    coordinates = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    noise = 0.2 * torch.randn(count, 2, generator=generator)
    return torch.utils.data.TensorDataset(coordinates + noise, arm)


def loss(model, batch):
    coordinates, arms = batch
    return nn.functional.cross_entropy(model(coordinates), arms)


def classify(model, batch):
    return model(batch[0]).argmax(-1)


class StopWhenFlat(zdoctor.Callback):
    """Stops the run after `patience` validations in a row without a lower loss."""

    def __init__(self, patience):
        self.patience, self.best, self.waited = patience, math.inf, 0

    def on_validation(self, run):
        if run.validation_loss < self.best:
            self.best, self.waited = run.validation_loss, 0
        else:
            self.waited += 1
        if self.waited == self.patience:
            run.stop()

    def state_dict(self):
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state):
        self.best, self.waited = state["best"], state["waited"]


if __name__ == "__main__":
    stopper = StopWhenFlat(patience=2)
    trainer = zdoctor.Trainer(
        {"strategy": "fsdp2", "steps": 100, "optimizer": {"lr": 1e-2}, "validation": {"every": 25}},
        model=classifier,
        loss=loss,
        predict=classify,
        data=points(2000, seed=0),
        validation=points(200, seed=1),
        callbacks=[stopper],
        output="runs/spirals-in-python",
    )
    trainer.fit()
    answers = torch.tensor(trainer.predict())
    right = (answers == points(200, seed=1).tensors[1]).float().mean()
    print(f"The best validation loss was {stopper.best:.3f}; {right:.0%} of the answers are right.")
