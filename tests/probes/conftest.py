"""Fixtures that write a Lightning or Transformers training script and probe it."""

import pytest
from support import script, write


@pytest.fixture
def lightning(probe, tmp_path):
    def call(arguments, code="", *flags, **options):
        # The script has no __main__ guard, so importing it would really train.
        fit = f"\nopen('ran', 'w')\nL.Trainer(devices=8, {arguments}).fit(Net())\n"
        write(tmp_path, {"train.py": script(code) + fit})
        return probe("train.py", *flags, **options)[1]

    return call


@pytest.fixture
def transformers(probe, tmp_path):
    def call(arguments, code="", callbacks="", *flags):
        text = (
            f"import transformers as T\nfrom transformers.trainer_callback import ExportableState\n"
            f"{code}\narguments = T.TrainingArguments('out', {arguments})\n"
            "model = T.AutoModelForCausalLM.from_pretrained('a-large-model')\n"
            f"T.Trainer(model, arguments, callbacks=[{callbacks}]).train()\n"
        )
        write(tmp_path, {"train.py": text})
        return probe("train.py", *flags)[1]

    return call
