"""Text and JSON Lines files, read in this process."""

import json
import tracemalloc
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from training import config_from

from zdoctor.instrument.world import World
from zdoctor.model.errors import UsageError
from zdoctor.train.data import LoaderFactory, files
from zdoctor.train.data.tokens import Tokenizer
from zdoctor.train.user_code import UserCode


def loader_for(path, rank=0, ranks=1, context=40, **data):
    job = config_from(model={"context": context}, data={"path": path, "global_batch": 4, **data})
    return LoaderFactory(job, UserCode(), World(rank, ranks, torch.device("cpu"))).training()


def samples(loader, steps=10**6):
    """Yield each sample's bytes, and those of its bytes that count in the loss."""
    for step in range(1, steps + 1):
        local_batch = loader.local_batch(step)
        if local_batch.is_exhausted:
            return
        for batch, count, _ in local_batch.batches:
            for row in range(count):
                tokens, labels = batch["input_ids"][row], batch["labels"][row, 1:]
                yield (
                    bytes(tokens[batch["attention_mask"][row] == 1].tolist()),
                    bytes(labels[labels >= 0].tolist()),
                )


def lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 32)
    monkeypatch.setattr(files, "_GROUP_BLOCKS", 3)


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text("aé \n", min_size=1, max_size=19), min_size=1, max_size=30), st.integers(0, 9)
)
def test_each_line_is_read_once_per_epoch_across_ranks_and_resumes(
    small_blocks, tmp_path, texts, stop
):
    path = lines(tmp_path / "a.jsonl", texts)
    whole = [text for text, _ in samples(loader_for(path, epochs=2))]
    for one_pass in (whole[: len(texts)], whole[len(texts) :]):
        assert Counter(one_pass) == Counter(f"{text}\n".encode() for text in texts)

    first = loader_for(path, epochs=2)
    taken = len(list(samples(first, stop)))
    for rank in range(2):
        resumed = loader_for(path, rank, 2, epochs=2)
        assert resumed.load_state_dict(first.state_dict()) is None
        assert [text for text, _ in samples(resumed)] == whole[taken:][rank::2]


def test_shuffling_reaches_over_the_whole_file(small_blocks, tmp_path):
    path = lines(tmp_path / "a.jsonl", map(str, range(1000)))
    order = [int(text) for text, _ in samples(loader_for(path, epochs=2))]
    assert {number // 250 for number in order[:20]} == {0, 1, 2, 3}
    assert order[:1000] != order[1000:]
    assert [int(t) for t, _ in samples(loader_for(path, epochs=1, shuffle=False))] == [*range(1000)]


def test_every_byte_is_predicted_except_the_first_of_a_block(tmp_path):
    (tmp_path / "a.txt").write_text(text := "one two three " * 50)
    read = samples(loader_for(tmp_path / "a.txt", epochs=1, shuffle=False))
    assert b"".join(counted for _, counted in read) == text[1:].encode()


def test_blocks_of_text_are_cut_between_characters(small_blocks, tmp_path):
    (tmp_path / "a.txt").write_text(text := "日本語" * 200)
    read = samples(loader_for(tmp_path / "a.txt", epochs=1, shuffle=False))
    assert "".join(sample.decode() for sample, _ in read) == text


@pytest.mark.parametrize(
    ("prompt", "completion", "kept", "counted"),
    [
        ("ab", "cd", b"abcd\n", b"cd\n"),
        ("ab", "cdefghijk", b"abcdefgh", b"cdefgh"),
        ("abcdefghij", "k", b"efghijk\n", b"k\n"),
        ("abcdefghij", "klmnopq", b"ghijklmn", b"klmn"),
    ],
)
def test_a_prompt_has_no_loss_and_leaves_room_for_the_completion(
    tmp_path, prompt, completion, kept, counted
):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": prompt, "completion": completion}))
    assert list(samples(loader_for(tmp_path / "a.jsonl", context=7, epochs=1))) == [(kept, counted)]


def test_a_file_saved_on_windows(tmp_path):
    (tmp_path / "a.JSONL").write_bytes(b'\xef\xbb\xbf{"body": "a"}\r\n\r\n{"body": "b"}')
    read = samples(loader_for(tmp_path / "a.JSONL", epochs=1, shuffle=False, field="body"))
    assert [text for text, _ in read] == [b"a\n", b"b\n"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl:3: this line is not a JSON object"),
        (b'["a"]\n', "a.jsonl:1: this line is not a JSON object"),
        (b'[\n {"text": "a"}\n]', "a.jsonl:1: this starts a JSON array"),
        (b"[" * 60000, "it nests too deeply"),
        (b'{"txt": "a"}\n', 'needs "text", or "prompt" and "completion", but its keys are "txt"'),
        (b'{"text": null}\n', '"text" is not a valid string'),
        (b'{"text": "\\ud800"}\n', '"text" is not a valid string'),
        (b'{"text": "a"}\n{"text": "\xe9"}\n', "a.jsonl:2: this is not UTF-8"),
        ('{"text": "a"}\n'.encode("utf-16"), "encoded as UTF-16"),
        (b"\n \n", "a.jsonl has no samples"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_line_is_reported(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(UsageError) as error:
        loader_for(tmp_path / "a.jsonl", shuffle=False).local_batch(1)
    assert message in str(error.value)


def test_resuming_with_changed_data_returns_a_note(tmp_path):
    first = loader_for(lines(tmp_path / "a.jsonl", "abcdefgh"), shuffle=False)
    first.local_batch(1)
    other = loader_for(lines(tmp_path / "b.jsonl", "stuvwxyz"), shuffle=False)
    assert "restarts" in other.load_state_dict(first.state_dict())
    assert next(samples(other))[0] == b"s\n"
    edited = loader_for(lines(tmp_path / "a.jsonl", [*"abcd", "edited"]), shuffle=False)
    assert "size" in edited.load_state_dict(first.state_dict())
    assert next(samples(edited))[0] == b"edited\n"


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(megabytes):
        (tmp_path / "a.jsonl").write_bytes((b'{"text": "%s"}\n' % (b"a" * 987)) * 1000 * megabytes)
        tracemalloc.start()
        loader = loader_for(tmp_path / "a.jsonl", ranks=500, global_batch=500, epochs=1)
        while not loader.local_batch(0).is_exhausted:
            pass
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(40) < 1.5 * peak(5) < 6e6


@pytest.mark.parametrize("offset", [0, 64])
def test_a_block_that_looks_like_utf_16_is_still_decoded_as_utf_8(tmp_path, offset):
    (path := tmp_path / "a.txt").write_text("a\0b\0")
    config = config_from()
    source = files.TextFile(path, config, Tokenizer(config), shuffle=False)
    assert source.decode(path.read_bytes(), offset) == "a\0b\0"
