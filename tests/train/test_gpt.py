"""The built-in GPT."""

from dataclasses import replace

import torch
from training import CONFIG

from zdoctor.model.train_config import TrainConfig
from zdoctor.train.gpt import GPT


def test_the_model_cannot_see_the_byte_that_it_predicts():
    model = GPT(TrainConfig().model)
    seen = []
    model.head.register_forward_hook(lambda module, inputs, logits: seen.append(logits))
    batch = torch.randint(256, (1, 9))
    model(batch)
    model(torch.cat([batch[:, :5], (batch[:, 5:] + 1) % 256], dim=1))
    assert torch.allclose(seen[0][:, :5], seen[1][:, :5], atol=1e-6)
    assert not torch.allclose(seen[0][:, 5], seen[1][:, 5])


def test_activation_checkpointing_keeps_fewer_activations():
    def kept(activation_checkpointing):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            GPT(replace(CONFIG.model, layers=8), activation_checkpointing)(
                torch.zeros(8, 10, dtype=torch.long)
            )
        return sum(sizes)

    assert kept(True) < kept(False) / 3
