"""`probe --model`, which trains the user's own model and batch."""

import pytest
from probing import not_passed, notes
from support import script, write

MODELS = """
import lightning as L, torch, transformers
from torch import nn

def classifier():
    layers = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Flatten(), nn.Linear(48, 4)
    return nn.Sequential(*layers), (torch.randn(8, 3, 8), torch.randint(4, (8,)))

def regressor():
    return nn.Linear(8, 1), torch.randn(16, 8), lambda model, x: (model(x) - 1).square().mean()

def language_model():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
    tokens = torch.randint(50, (4, 8))
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}

class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 4), nn.Linear(4, 8)
    def training_step(self, batch, index):
        self.log("loss", loss := (self.decoder(self.encoder(batch)) - batch).square().mean())
        return loss

def autoencoder():
    return Autoencoder(), torch.randn(8, 8)

def with_unused_layer():
    model, batch = autoencoder()
    model.spare = nn.Linear(2, 2)
    return model, batch

def only_a_model():
    return nn.Linear(2, 2)
"""


LOOKS_INSIDE = """
class Looks(L.Callback):
    def on_train_end(self, trainer, module):
        module.encoder.weight.shape
L.Trainer(strategy="ddp", callbacks=[Looks()]).fit(Net())
"""


@pytest.fixture(autouse=True)
def _models(tmp_path):
    files = {"train.py": script(LOOKS_INSIDE), "hf.yaml": "per_device_train_batch_size: 4\nseed: 1"}
    write(tmp_path, {"lab/models.py": MODELS, **files})


@pytest.mark.parametrize(
    ("factory", "flags"),
    [
        ("classifier", ["--strategy", "zero3"]),
        # The weight has only one row, which leaves a rank without a shard.
        ("regressor", ["--strategy", "fsdp1"]),
        ("language_model", ["hf.yaml"]),
        ("autoencoder", ["train.py"]),
    ],
)
def test_a_users_model_passes(probe, factory, flags):
    _, report = probe("--model", f"lab.models:{factory}", *flags)
    assert not_passed(report) == []
    assert abs(report["runs"][0]["losses"][0] - 5.6) > 0.5
    assert "was left out" not in notes(report)


def test_faults_show_in_a_users_model(probe):
    flags = ["--strategy", "ddp", "--model"]
    _, report = probe(*flags, "lab.models:regressor", faults=["no-gradient-sync"])
    assert not_passed(report)[0].startswith("parity: the loss diverges from the unsharded run")
    _, report = probe(*flags, "lab.models:with_unused_layer")
    assert "Expected to have finished reduction" in not_passed(report)[0]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("lab.models", "must be package.module:factory"),
        ("lab.absent:make", "there is no module lab.absent"),
        ("lab.models:only_a_model", "it must return (model, batch)"),
    ],
)
def test_a_wrong_factory_is_bad_usage(probe, capsys, path, message):
    assert probe("--strategy", "ddp", "--model", path) == (2, None)
    assert message in capsys.readouterr().err


def test_a_model_that_raises_is_blamed_and_not_the_machine(probe, tmp_path):
    factory = """
        import torch
        def build():
            return torch.nn.Linear(4, 2), torch.randn(8, 5), lambda model, x: model(x).mean()
    """
    write(tmp_path, {"net.py": factory, "job.yaml": "trainer: {strategy: ddp}"})
    _, report = probe("job.yaml", "--model", "net:build")
    assert "net:build fails in a single plain process too, so look at its code." in report["notes"]
    assert "the machine" not in " ".join(report["notes"])
