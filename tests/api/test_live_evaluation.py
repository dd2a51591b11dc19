"""A live Trainer's datasets and metrics are not replayed, so no rule may find them missing."""

import torch
from transformers import Trainer, TrainingArguments

import zdoctor


def test_a_live_trainer_that_evaluates_has_no_findings(tmp_path):
    arguments = TrainingArguments(
        tmp_path, use_cpu=True, eval_strategy="epoch", metric_for_best_model="f1"
    )
    rows = [{"input": torch.ones(1)}]
    trainer = Trainer(
        torch.nn.Linear(1, 1),
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {"f1": 1.0},
    )
    assert zdoctor.check(trainer).findings == []
