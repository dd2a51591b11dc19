"""Run the examples in docs/guide/fine-tuning.md."""

from guide_pages import files_of, replace_once
from guide_runs import covers
from support import write

PREPARE = """
import tuning
tuning.write_model("llama")
"""
COMPARE = """
from safetensors.torch import load_file
before, after = (load_file(f"{name}/model.safetensors") for name in ("llama", "merged"))
assert all(after[name].shape == weight.shape for name, weight in before.items())
print("changed:", sum(not after[name].equal(weight) for name, weight in before.items()))
"""


@covers("fine-tuning", "fine-tuning-merge")
def test_the_adapter_is_trained_and_merged(replay, tmp_path):
    # Each run gets a copy of its folder, so the files that they share are kept outside it.
    shared = tmp_path / "shared"
    files = {**files_of("fine-tuning"), **files_of("fine-tuning-merge")}
    files = replace_once(files, "train.py", "bf16=True", "bf16=False")
    write(shared, {**files, "train.jsonl": '{"text": "a b c"}\n' * 16})

    def run(code, ranks):
        moved = f"import os; os.chdir({str(shared)!r}); os.environ['HF_DATASETS_CACHE'] = 'cache'\n"
        write(tmp_path / "job", {"train.py": moved + code})
        failure, output = replay(tmp_path / "job", ranks=ranks)
        assert failure is None
        return output

    run(PREPARE, 1)
    run(files["train.py"], 2)
    assert "changed: 7" in run(files["merge.py"] + COMPARE, 1)
