"""Which tokens of a chat are trained on, and how samples are packed."""

import pytest
from chats import CHATS, TEMPLATE, chat, chat_job, new_tokenizer, save_model
from hypothesis import given, settings
from hypothesis import strategies as st
from training import curve, train_along, usage_error

from zdoctor.train.data import chats
from zdoctor.train.data.samples import best_fit

MARKED = TEMPLATE.replace(
    "{{ m.content }}</s>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}",
)
# As Mistral's templates do with the system prompt, it changes the last question.
REWRITING = TEMPLATE.replace(
    "{{ m.content }}", "{{ '!' if loop.revindex < 3 and m.role == 'user' }}{{ m.content }}"
)


def trained_text(template, messages, first=0):
    tokenizer = new_tokenizer(template)
    tokens, is_target = chats.encode(tokenizer, messages, None, first)
    return tokenizer.decode(
        [token for token, is_on in zip(tokens, is_target, strict=True) if is_on]
    )


@pytest.mark.parametrize("template", [TEMPLATE, MARKED, REWRITING])
@pytest.mark.older
def test_only_the_assistants_turns_are_trained_on(template):
    messages = chat("say a", "a", "<assistant> b", "b b", "unanswered")["messages"]
    assert trained_text(template, messages) == "a</s>b b</s>"
    assert trained_text(template, messages, first=2) == "b b</s>"


def test_without_an_end_of_turn_token_the_model_learns_to_start_the_next_turn():
    messages = chat("say a", "a", "say b", "b")["messages"]
    assert trained_text(TEMPLATE.replace("</s>", ""), messages) == "a<user>b<user>"


@pytest.mark.parametrize(
    ("template", "messages", "words"),
    [
        (TEMPLATE.replace("{{ m.content }}", ""), chat("hi", "ho")["messages"], "ignores a text"),
        (None, CHATS[0]["messages"], "has no chat template"),
        (TEMPLATE, [{"from": "human", "value": "hi"}], 'message 1 needs a "role"'),
        ("{{ raise_exception('roles must alternate') }}", CHATS[0]["messages"], "must alternate"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused(template, messages, words):
    with pytest.raises(ValueError, match=words):
        trained_text(template, messages)


@given(st.lists(st.integers(2, 20), max_size=40))
@settings(derandomize=True, max_examples=50)
def test_packs_hold_each_sample_once_and_at_most_one_is_half_empty(lengths):
    packs = best_fit(lengths, 20)
    sizes = [sum(lengths[index] for index in pack) for pack in packs]
    assert sorted(index for pack in packs for index in pack) == [*range(len(lengths))]
    assert max(sizes, default=0) <= 20 and sum(size <= 10 for size in sizes) <= 1


def test_packing_does_not_change_the_loss_under_any_engine(
    on_ranks, chat_model, chat_file, tmp_path
):
    """Every step trains on all the chats, so the two curves must be the same."""
    curves = []
    for packing, size, route in (
        (False, 12, "ddp:1"),
        (True, 4, "ddp:2 fsdp1:2 fsdp2:2 zero0:2 zero1:2 zero2:2 zero3:2"),
    ):
        data = {"packing": packing, "global_batch": size, "epochs": 7}
        job, lines = on_ranks.plan(tmp_path / str(size), chat_job(chat_model, chat_file, data=data))
        curves.append(train_along(on_ranks, tmp_path / str(size), route, job, 1 if packing else 7))
    assert "packed into 4 rows" in lines[0]
    assert curves[1] == pytest.approx(curves[0], abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "kind", ["mamba", pytest.param("llama", marks=pytest.mark.requires("transformers<4.52"))]
)
def test_a_model_that_mixes_packed_samples_is_refused(
    kind, precision, on_ranks, chat_file, tmp_path
):
    model = save_model(tmp_path / "model", kind)
    job, _ = on_ranks.plan(
        tmp_path, chat_job(model, chat_file, data={"packing": True}, precision=precision)
    )
    assert "see the one before it" in usage_error(on_ranks(tmp_path, "ddp", 1, range(1, 2), job))


def test_predict_puts_a_prompt_through_the_template(on_ranks, chat_model, chat_file, tmp_path):
    job, _ = on_ranks.plan(tmp_path, chat_job(chat_model, chat_file, data={"epochs": 20}))
    curve(on_ranks(tmp_path, "ddp", 1, range(1, job.steps + 1), job))
    checkpoint, output = tmp_path / "checkpoints/step-00000060", tmp_path / "answers"
    arguments = {"prompts": ["abc"], "max_new_tokens": 3, "output": output}
    on_ranks.task("predict", "ddp", 1, job, checkpoint=checkpoint, **arguments)
    assert '"completion": "aye"' in output.read_text()
