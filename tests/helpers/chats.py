"""A tiny chat model, chats for it, and a run of TRL's SFTTrainer to compare with."""

import json
import string

import torch
import transformers
from training import config_from

from zdoctor.train.schedule import learning_rate

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SPECIAL = ["</s>", "<user>", "<assistant>", "<system>"]


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


CHATS = [
    chat(*[string.ascii_lowercase[n : 2 * n + 1], "aye " * (1 + n % 3)] * (1 + n % 2))
    for n in range(12)
]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def new_tokenizer(template=TEMPLATE):
    """Return a tokenizer with one token for each character."""
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *string.printable])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    )


def save_model(folder, kind="llama", **options):
    (tokenizer := new_tokenizer()).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 96}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer),
        tie_word_embeddings=True,
        eos_token_id=0,
        **sizes,
        **options,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def chat_job(model, path, model_keys=(), **sections):
    """Return a format 2 config. Each of `sections` adds to the section of its name."""
    keys = {
        "model": {"pretrained": str(model), **dict(model_keys)},
        "data": {"path": str(path), "epochs": 3, "global_batch": 4, "micro_batch": 2},
        "optimizer": {"lr": 1e-2, "eps": 1e-6},
    }
    for name, value in sections.items():
        keys[name] = {**keys.get(name, {}), **value} if isinstance(value, dict) else value
    return config_from(zdoctor=2, **keys)


def sft_trainer(job, output, callbacks=(), **options):
    """Return TRL's trainer for a planned LoRA job with `shuffle: false`, on one CPU process."""
    import datasets
    import peft
    import trl

    settings, (micro_batch, accumulation) = job.optimizer, job.split_batch(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model.pretrained, dtype="auto")
    torch.manual_seed(job.seed)
    rank = job.model.lora.rank
    lora = peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(model, lora).float()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, settings.lr, eps=settings.eps, weight_decay=settings.weight_decay
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: learning_rate(job, done + 1) / settings.lr
    )
    arguments = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "max_steps": job.steps,
        "max_length": job.model.context,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": accumulation,
        "train_sampling_strategy": "sequential",
        "assistant_only_loss": True,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": [],
    }
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(str(output), **{**arguments, **options}),
        train_dataset=datasets.load_dataset("json", data_files=job.data.path, split="train"),
        callbacks=[*callbacks],
        optimizers=(optimizer, schedule),
    )
