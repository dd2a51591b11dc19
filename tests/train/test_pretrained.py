"""Hugging Face causal models: distilgpt2 from the Hub, and a tiny Llama in a folder."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from support import run
from training import config_from, curve, train_along, usage_error

from zdoctor.train.checkpoint.export import export_pretrained
from zdoctor.train.checkpoint.run_dir import find_checkpoint

DISTILGPT2 = "distilbert/distilgpt2"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
WORDS = ["<s>", "</s>", "?", *"abcdefghij"]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.mark.slow
def test_distilgpt2_has_the_losses_of_the_transformers_trainer(on_ranks, tmp_path):
    """Both use samples of unequal length, accumulation, clipping, weight decay and warm-up."""
    texts = [f"Rank {n} " + "waits for the others and " * (n % 4) + "saves." for n in range(16)]
    job = config_from(
        steps=4,
        model={"pretrained": DISTILGPT2, "arguments": NO_DROPOUT, "context": 64},
        data={
            "path": write_lines(tmp_path / "texts.jsonl", ({"text": text} for text in texts)),
            "global_batch": 4,
            "micro_batch": 1,
            "shuffle": False,
        },
        optimizer={
            "lr": 1e-4,
            "warmup_steps": 2,
            "weight_decay": 0.1,
            "weight_decay_on": "matrices",
            "decay": "linear",
        },
    )
    ours = curve(on_ranks(tmp_path / "run", "ddp", 2, range(1, 5), job))

    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    samples = [tokenizer(text + tokenizer.eos_token)["input_ids"] for text in texts]

    def collate(rows):
        def padded(value):
            rows_now = [torch.tensor(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(rows_now, True, value)

        labels = padded(-100)
        # The first token is never predicted, but for GPT-2 their Trainer counts it in the mean.
        labels[:, 0] = -100
        return {"input_ids": padded(0), "labels": labels}

    class Scheduled(transformers.Trainer):
        def create_scheduler(self, *_, **__):
            # Transformers' own warm-up starts at 0, a step behind.
            factors = [0.5, 1.0, 0.55, 0.1, 0.0]
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                self.optimizer, factors.__getitem__
            )
            return self.lr_scheduler

    arguments = transformers.TrainingArguments(
        tmp_path / "theirs",
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        learning_rate=1e-4,
        weight_decay=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2, **NO_DROPOUT)
    trainer = Scheduled(model, arguments, collate, samples)
    trainer.train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert ours[-1] < ours[0] - 1


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A tiny Llama like many published models: bf16, tied embeddings and an unsaved buffer."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    folder = tmp_path_factory.mktemp("llama")
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=23,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=16,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


PAIRS = [
    {"prompt": " ".join("abcdefghij"[: n + 1]), "completion": " ".join("jihgfedcba"[n:][:4])}
    for n in range(10)
]


def llama_job(llama, folder, **keys):
    path = write_lines(folder / "pairs.jsonl", PAIRS)
    data = {"path": path, "global_batch": 6, "micro_batch": 2, "shuffle": False}
    return config_from(
        model={"pretrained": str(llama), "context": 16},
        data=data,
        validation={"path": path},
        **keys,
    )


def loss_of(model, pairs):
    """Return the mean loss over the completions' tokens, computed without padding."""
    total, tokens = 0, 0
    for pair in pairs:
        prompt = [0, *map(WORDS.index, pair["prompt"].split())]
        answer = [*map(WORDS.index, pair["completion"].split()), 1]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        tokens += len(answer)
    return total / tokens


def test_padding_and_accumulation_do_not_change_the_curve(on_ranks, llama, tmp_path):
    sgd = {"name": "sgd", "lr": 0.3, "warmup_steps": 0, "final_fraction": 1, "weight_decay": 0}
    job = llama_job(llama, tmp_path, optimizer=sgd, activation_checkpointing=True)
    ours = train_along(on_ranks, tmp_path / "run", "zero3:2 fsdp1:2 fsdp2:3 zero1:2 ddp:1", job)

    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9), []
    for step in range(len(ours)):
        loss = loss_of(model, (PAIRS * 6)[6 * step :][:6])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())
    assert ours == pytest.approx(expected, abs=1e-4)


def test_evaluate_and_predict_match_the_model_exported_from_zero3(on_ranks, llama, tmp_path):
    job = llama_job(llama, tmp_path, optimizer={"lr": 0.02})
    train_along(on_ranks, tmp_path / "run", "zero3:2", job, 20)
    saved = find_checkpoint(tmp_path / "run", print)
    export_pretrained(saved, tmp_path / "tuned")
    model, about = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "tuned", output_loading_info=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert not any(about.values())
    assert (model.dtype, model.config.use_cache) == (torch.float32, True)

    done = run("evaluate", tmp_path / "run", "--cpu", 1, "--strategy", "ddp", "--format", "json")
    score = json.loads(done.stdout)
    assert (score["step"], score["samples"], score["tokens"]) == (20, 10, 44)
    assert score["loss"] == pytest.approx(loss_of(model, PAIRS).item(), abs=1e-5)

    prompts = ["a", "a b c d e f g h i", "a b c", "a b c d e f g h i j", "a b"]
    asked = {"checkpoint": saved.path, "max_new_tokens": 4, "output": tmp_path / "answers"}
    assert on_ranks.task("predict", "zero3", 2, job, prompts=prompts, **asked).failure is None
    for prompt, line in zip(prompts, (tmp_path / "answers").read_text().splitlines(), strict=True):
        start = tokenizer(prompt, return_tensors="pt")["input_ids"]
        answer = model.generate(start, max_new_tokens=4, do_sample=False)[0, start.shape[1] :]
        expected = tokenizer.decode(answer, skip_special_tokens=True)
        assert json.loads(line) == {"prompt": prompt, "completion": expected}


def test_a_model_with_a_vocabulary_is_not_fed_bytes(on_ranks, tmp_path):
    job = config_from(model={"factory": "own:llama"})
    assert "would be fed bytes" in usage_error(on_ranks(tmp_path, "ddp", 1, range(1, 2), job))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"context": 17}, "has only 16 positions"),
        ({"arguments": {"atention_dropout": 0.1}}, "atention_dropout"),
        ({"pretrained": "/no/such/folder"}, "model.pretrained is /no/such/folder, which cannot"),
    ],
)
def test_a_mistake_in_the_model_settings_is_reported(on_ranks, llama, tmp_path, model, message):
    job = llama_job(llama, tmp_path)
    job = replace(job, model=replace(job.model, **model))
    assert message in usage_error(on_ranks(tmp_path / "run", "ddp", 1, range(1, 2), job))
