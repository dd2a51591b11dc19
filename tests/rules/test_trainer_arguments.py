"""Each row of the tables of rejected arguments, against the installed Transformers and TRL."""

import re
import runpy
import sys
from importlib import metadata

import pytest
from fine_tunes import IMPORTS
from support import ROOT, found

from zdoctor.model.versions import at_least
from zdoctor.rules.builtin.trainer_arguments import TRANSFORMERS, TRL

ROWS = {each.name: each for each in (*TRANSFORMERS, *TRL)}
START = f"""{IMPORTS}
from trl import KTOConfig, KTOTrainer
from tuning import PROMPTS, ROWS, TEXTS
PAIRS = Dataset.from_list([dict(prompt="a ", chosen="b", rejected="c")] * 2)
CPU = dict(output_dir="out", use_cpu=True, bf16=False, report_to="none")
load = lambda: AutoModelForCausalLM.from_pretrained("tiny-llama")
model, lora = load(), LoraConfig(task_type="CAUSAL_LM")
tokenizer = AutoTokenizer.from_pretrained("tiny-llama", pad_token="<unk>")
def reward(completions, **_): return [0.0] * len(completions)
"""


def plain(arguments, rows="ROWS", then=""):
    given = f"TrainingArguments(**CPU, {arguments}), train_dataset={rows}, eval_dataset=ROWS"
    return f"Trainer(model, {given}){then}"


def trl(name, arguments="", more="", model="model"):
    rows = {"SFT": "TEXTS", "GRPO": "PROMPTS"}.get(name, "PAIRS")
    given = f"args={name}Config(**CPU, {arguments}), train_dataset={rows}"
    return f"{name}Trainer({model}, {given}, processing_class=tokenizer, {more})"


STREAM = "class Stream(torch.utils.data.IterableDataset):\n  def __iter__(self): pass\n"
COLLATOR = "data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False)"
EXAMPLES = {
    "prefetch without workers": plain("dataloader_prefetch_factor=2"),
    "plateau without evaluation": plain("lr_scheduler_type='reduce_lr_on_plateau'"),
    "minimum rate missing": plain("lr_scheduler_type='cosine_with_min_lr'", then=".train()"),
    "best without a metric": plain("save_strategy='best', eval_strategy='epoch'"),
    "logging every 0 steps": plain("logging_steps=0"),
    "fractional logging_steps": plain("logging_steps=1.5"),
    "fractional eval_steps": plain("eval_steps=1.5, eval_strategy='steps'"),
    "fractional save_steps": plain("save_steps=1.5"),
    "streaming without max_steps": STREAM + plain("", "Stream()"),
    "unknown task type": "model = get_peft_model(model, LoraConfig(task_type='LM'))\n" + plain(""),
    "two adapters": trl("SFT", "", "peft_config=lora", "get_peft_model(model, lora)"),
    "adapter on lm_head": trl("SFT", "", "peft_config=LoraConfig(target_modules=['lm_head'])"),
    "reference model beside peft_config": trl("DPO", "", "ref_model=load(), peft_config=lora"),
    "reference model with an adapter": trl("DPO", "", "ref_model=get_peft_model(load(), lora)"),
    "the model as its own reference": trl("DPO", "", "ref_model=model"),
    "synchronized reference with an adapter": trl("DPO", "sync_ref_model=True", "peft_config=lora"),
    "synchronized and precomputed reference": trl(
        "DPO", "sync_ref_model=True, precompute_ref_log_probs=True", "ref_model=load()"
    ),
    "own collator without padding": trl("SFT", "padding_free=True", COLLATOR),
    "own collator with packing": trl("SFT", "packing=True", COLLATOR),
    "one sample for the KL term": trl("KTO", "per_device_train_batch_size=1", "ref_model=load()"),
    "one generation": trl("GRPO", "num_generations=1", "reward_funcs=reward"),
    "two generation sizes": trl(
        "GRPO", "generation_batch_size=8, steps_per_generation=1", "reward_funcs=reward"
    ),
    "reward weights": trl("GRPO", "reward_weights=[1, 2]", "reward_funcs=[reward]"),
}


def is_installed(release):
    package, version = release.split()
    return at_least(metadata.version(package), version)


def test_every_row_has_an_example():
    assert EXAMPLES.keys() == ROWS.keys()


@pytest.mark.older
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_row_is_reported_if_the_installed_version_raises(name, check, monkeypatch):
    row = ROWS[name]
    report = check(
        {"train.py": START + EXAMPLES[name]},
        "train.py",
        select=["trainer-arguments-conflict", "trl-arguments-conflict"],
    )
    applies = (not row.since or is_installed(row.since)) and not (
        row.until and is_installed(row.until)
    )
    assert [each.message.startswith(row.problem) for each in report.findings] == [True] * applies
    assert len(found(report)) == applies

    monkeypatch.syspath_prepend(ROOT / "rules")
    monkeypatch.delitem(sys.modules, "tuning", raising=False)
    if applies:
        with pytest.raises((ValueError, NotImplementedError)) as raised:
            runpy.run_path("train.py")
        assert is_recognized(raised.value)
    elif row.until:
        runpy.run_path("train.py")


def is_recognized(error):
    """Return whether `triage` attributes the error to one of the two rules."""
    from zdoctor.log_analysis.signatures import signatures

    ours = (each for each in signatures() if each.name.endswith("-arguments-conflict"))
    return any(re.search(each.says, str(error)) for each in ours)
