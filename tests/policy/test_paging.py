"""Rows take pages as they grow, and a full cache or a full GPU changes no sample."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import tiny
from lit_rubric import Objective, RunStopped
from lit_rubric.grpo.update import accumulate_gradient
from lit_rubric.policy import cached_attention
from lit_rubric.policy.cache import PAGE, Cache
from lit_rubric.policy.model import Policy

PROMPTS = [tuple(token % 29 + 3 for token in range(length)) for length in (70, 1, 65)]


def tokens_of(groups):
    return [row.tokens for group in groups for row in group]


def watched(policy):
    """The rows in each of its decoding steps. Slots that were never written hold NaN, which would spread."""
    batches, decode, allocate = [], policy.engine.decode, policy.engine.cache.allocate
    policy.engine.decode = lambda contexts, *rest: batches.append(len(contexts)) or decode(contexts, *rest)
    policy.engine.cache.allocate = lambda pages: (allocate(pages), policy.engine.cache.stored.fill_(torch.nan))
    return batches


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    pages=st.integers(8, 14), group_size=st.integers(1, 4), inserted=st.sampled_from([0, 3, 70]), seed=st.integers(0, 9)
)
def test_a_small_cache_changes_no_sample(pages, group_size, inserted, seed):
    def sampled(policy):
        rows = reference.rows(PROMPTS, group_size, 200, seed)
        return reference.sample(policy, rows, pause_on=[5], insert=[9] * inserted)

    policy = reference.policy(pages=pages)
    policy.plan = replace(policy.plan, prefill_tokens=50)
    watched(policy)
    groups = sampled(policy)
    assert tokens_of(groups) == tokens_of(sampled(reference.policy()))
    reference.assert_agreement(policy, groups, 1e-4)


def test_rows_that_outgrow_the_cache_are_evicted_and_go_on_later():
    policy = reference.policy(pages=9)
    batches = watched(policy)
    groups = reference.sample(policy, reference.rows(PROMPTS[2:], 4, 200), pause_on=())
    # The prompt takes one page, and each row four in the end.
    assert batches == [4] * (2 * PAGE) + [2] * (2 * (200 - 2 * PAGE))
    reference.assert_agreement(policy, groups, 1e-4)


def test_more_rows_decode_at_once_where_answers_are_short():
    policy = reference.policy(pages=17)
    batches = watched(policy)
    reference.sample(policy, reference.rows(PROMPTS[2:], 8, 200))
    assert batches[0] == 8 == 2 * policy.plan.full_rows(replace(policy.work, prompt_tokens=64))


def test_the_decoding_of_a_gpus_plain_path_is_right(monkeypatch):
    def gathered(cache, spans, heads):
        return cached_attention._Gathered(cache, spans, [1] * len(spans), spans[0][0])

    monkeypatch.setattr(cached_attention, "_InPlace", gathered)
    policy = reference.policy()
    watched(policy)
    reference.assert_agreement(
        policy, reference.sample(policy, reference.rows(PROMPTS, 3, 80), range(2), [9] * 60), 1e-4
    )


def test_the_cache_holds_no_memory_during_the_update(tmp_path, monkeypatch):
    held, logprobs = [], Policy.logprobs
    monkeypatch.setattr(
        Policy, "logprobs", lambda self, pack: held.append(self.engine.cache.pages) or logprobs(self, pack)
    )
    tiny.fit(tmp_path, steps=2)
    assert set(held) == {0}


def test_a_deleted_policy_is_freed_at_once():
    policy = reference.policy()
    reference.sample(policy, reference.rows())
    cache = weakref.ref(policy.engine.cache)
    gc.disable()
    try:
        del policy
        assert cache() is None
    finally:
        gc.enable()


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_sampling_that_runs_out_of_memory_goes_on_with_fewer_rows(monkeypatch, caplog):
    expected = reference.sample(reference.policy(), reference.rows())
    policy, steps, allocate = reference.policy(), iter(range(10**6)), Cache.allocate
    decode = policy.engine.decode
    monkeypatch.setattr(
        Cache, "allocate", lambda cache, pages: (out_of_memory if pages > 10 else allocate)(cache, pages)
    )
    policy.engine.decode = lambda rows, *rest: (out_of_memory if next(steps) > 2 and len(rows) > 4 else decode)(
        rows, *rest
    )
    with caplog.at_level("INFO"):
        groups = reference.sample(policy, reference.rows())
    assert tokens_of(groups) == tokens_of(expected)
    assert policy.plan.rows == 4
    assert "ran out of memory while sampling; going on with at most 4 rows" in caplog.text
    reference.assert_agreement(policy, groups, 1e-4)


@pytest.mark.parametrize("room", [500, 100])
def test_an_update_that_runs_out_of_memory_midway_gives_the_same_gradient(room):
    policy = reference.policy()
    scored = reference.scored(reference.sample(policy, reference.rows(PROMPTS * 2, 4, 60), pause_on=()))
    metrics = accumulate_gradient(policy, Objective(), scored, 60)
    expected, packs, logprobs = reference.gradient(policy), iter(range(10**6)), policy.logprobs

    def within_the_room(pack):
        fits = len(pack.tokens) <= room * (10 if policy.plan.recompute else 1)
        return (logprobs if next(packs) == 0 or fits else out_of_memory)(pack)

    policy.logprobs = within_the_room
    assert accumulate_gradient(policy, Objective(), scored, 60) == pytest.approx(metrics, abs=1e-6)
    torch.testing.assert_close(reference.gradient(policy), expected)
    assert policy.plan.micro_batch_tokens < 500
    assert policy.plan.recompute == (room == 100)


@pytest.mark.parametrize("target", ["model.Policy.logprobs", "engine.Engine.decode", "model.load_base"])
def test_when_nothing_fits_the_run_stops_and_names_a_setting(target, tmp_path, monkeypatch):
    monkeypatch.setattr(f"lit_rubric.policy.{target}", out_of_memory)
    with pytest.raises(RunStopped, match=r"ran out of memory .* Set model\.policy\.quantize"):
        tiny.fit(tmp_path, datamodule=tiny.data(val=None, val_size=0))
