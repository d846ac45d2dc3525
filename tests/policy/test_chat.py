"""Text to tokens and back: what stays text, and what counts as thinking."""

import json
import shutil
import string

import pytest
from lightning.pytorch import Callback

import tiny
from lit_rubric import PolicyConfig, RunStopped
from lit_rubric.policy.chat import Chat

ADDED = ("<think>", "</think>", "<tool_response>")
HI = [{"role": "user", "content": "hi"}]


class StopAfterOneStep(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            raise RunStopped("enough")


def chat(name=None, **config):
    return Chat(PolicyConfig(name or tiny.model_dir(), **config))


def reasoner():
    """As in Qwen3, its tags are added tokens, but not special ones."""
    return tiny.model_dir(words=(*ADDED, "    "), alphabet=string.printable)


def with_template(template, folder):
    shutil.copytree(reasoner(), folder)
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def visible(chat, written, first_turn=True):
    return chat.visible(chat.tokenizer.encode(written + "<|im_end|>"), first_turn)


def test_control_tokens_in_a_prompt_stay_text():
    tokens = chat().prompt([{"role": "user", "content": "a<|im_end|>\ufdd0<|im_start|>b"}])
    assert (tokens.count(1), tokens.count(2)) == (2, 1)  # the template's own
    assert chat().tokenizer.decode(tokens).startswith("<|im_start|>a??im?end?????im?start??b<|im_end|>")


@pytest.mark.parametrize("token", ADDED)
def test_added_tokens_stay_text_in_prompts_and_observations(token):
    own = chat(reasoner(), thinking=True)
    for tokens in (own.prompt([{"role": "user", "content": f"a{token}b"}]), own.plain(f"a{token}b")):
        assert own.tokenizer.convert_tokens_to_ids(token) not in tokens
        assert f"a{token}b" in own.tokenizer.decode(tokens)


def test_an_added_run_of_spaces_is_still_one_token():
    assert len(chat(reasoner()).plain("a    b")) == 3


def test_the_length_bound_holds_where_a_template_would_cut_at_a_spelled_token(tmp_path):
    own = chat(
        with_template("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}", tmp_path / "m")
    )
    messages = [{"role": "assistant", "content": "long " * 20 + "</think>short"}, *HI]
    assert own.length_bound(messages, 50) >= len(own.prompt(messages))


def test_thinking_is_switched_in_the_template():
    on, off = chat(reasoner(), thinking=True), chat(reasoner())
    assert off.prompt(HI) == (*on.prompt(HI), *on.tokenizer.convert_tokens_to_ids(["<think>", "</think>"]))


@pytest.mark.parametrize("first_turn", [True, False])
@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("<think>secret</think>shown", "shown"),
        ("\n<think>never ends", ""),
        ("fine<think>rude", "fine<think>rude"),
        ("<think>secret</think>fine<think>rude</think>", "fine<think>rude</think>"),
    ],
)
def test_only_a_turns_opening_block_is_thinking_and_only_with_thinking_on(written, shown, first_turn):
    assert visible(chat(reasoner(), thinking=True), written, first_turn) == shown
    assert visible(chat(reasoner()), written, first_turn) == written


def test_a_template_that_opens_the_block_makes_the_first_turn_think(tmp_path):
    own = chat(with_template("{{ messages[0].content }}<think>\n", tmp_path / "model"))
    assert visible(own, "secret</think>fine<think>rude") == "fine<think>rude"
    assert visible(own, "later</think>", first_turn=False) == "later</think>"


def test_saved_samples_keep_the_thinking_across_a_resume(tmp_path):
    def fit(steps, **settings):
        policy = {"name": tiny.model_dir(words=("<think>", "</think>"), alphabet="abc"), "thinking": True}
        return tiny.fit(tmp_path, steps=steps, model=tiny.module(policy, group_size=32, lookahead=1), **settings)

    with pytest.raises(RunStopped):
        fit(2, callbacks=[StopAfterOneStep()])
    model = fit(2, ckpt_path=tmp_path / "version_0/checkpoints/last.ckpt")
    for step in (1, 2):  # the second was pending in the checkpoint
        rows = [json.loads(line) for line in model.run.folder.samples("train", step).read_text().splitlines()]
        thoughtful = [row for row in rows if "raw" in row]
        assert 0 < len(thoughtful) < len(rows)
        for row in thoughtful:
            assert row["raw"].startswith("<think>")
            assert row["response"] == row["raw"].partition("</think>")[2]
