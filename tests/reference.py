"""A policy with a non-zero adapter, and transformers' plain forward pass to hold it against."""

from dataclasses import replace

import numpy as np
import torch

import tiny
from lit_rubric import Answer, Episode, Group, Objective, PolicyConfig, Scored
from lit_rubric.grpo.update import accumulate_gradient
from lit_rubric.policy.memory import Workload
from lit_rubric.policy.model import Policy
from lit_rubric.policy.path import PLAIN
from lit_rubric.policy.protocols import Completion, PromptGroup
from lit_rubric.policy.sampler import Sampler

PROMPTS = [(1, 5, 9, 7, 11, 4, 8), (1, 6, 3), (1, 20, 21, 22, 23, 24, 25, 26, 27, 28, 12)]


def policy(name=None, temperature=1.0, pages=None, device="cpu", path=PLAIN, **config):
    config = PolicyConfig(name or tiny.model_dir(), **{"lora_rank": 4, "dtype": "float32"} | config)
    made = Policy(config, Workload(200, 200, 8, 8), temperature, torch.device(device), seed=0)
    made.take(path)
    made.plan = replace(made.plan, cache_pages=pages or made.plan.cache_pages)
    perturb(made, 0)
    return made


def perturb(made, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in made.model.named_parameters():
        if "lora_B" in name:
            weight.data.copy_(0.01 * torch.randn(weight.shape, generator=generator))


def distributions(made, prompt, tokens):
    """[tokens, vocabulary] log-probabilities, one sequence at a time."""
    ids = torch.tensor([[*prompt, *tokens]], device=made.decoder.device)
    return (made.model(ids).logits[0, len(prompt) - 1 : -1].float() / made.head.temperature).log_softmax(-1).cpu()


def logprobs(made, prompt, tokens):
    return distributions(made, prompt, tokens).gather(1, torch.tensor(tokens)[:, None])[:, 0]


def rows(prompts=PROMPTS, group_size=3, limit=20, seed=0):
    rng = np.random.default_rng(seed)
    return [[Completion(prompt, rng.random(limit)) for _ in range(group_size)] for prompt in prompts]


def sample(made, groups, pause_on=tiny.ENDS, insert=()):
    """With `insert`, a row's first pause is answered with those tokens."""
    sampler = Sampler(made, groups, set(pause_on))
    while sampler.busy:
        for row in sampler.advance():
            if insert and all(row.sampled) and row.room > len(insert):
                sampler.resume(row, insert)
            else:
                sampler.close(row)
    return groups


def episode(row):
    return Episode(tuple(row.tokens), tuple(row.logprobs), tuple(row.sampled), row.entropy, "", Answer(""), False)


def trainer_logprobs(made, groups):
    """Each row's, through the packed update."""
    found = {}
    for tokens in made.score([PromptGroup(group[0].prompt, group) for group in groups]):
        values = tokens.logprobs.detach()
        found |= {number: values[tokens.episode == number].cpu() for number in tokens.episode.unique().tolist()}
    return [found[number] for number in range(sum(map(len, groups)))]


def assert_agreement(made, groups, tolerance):
    """The sampler, the trainer and transformers, on the policy's own tokens."""
    for row, trained in zip((row for group in groups for row in group), trainer_logprobs(made, groups), strict=True):
        own = torch.tensor(row.sampled)
        expected = logprobs(made, row.prompt, row.tokens).detach()[own]
        torch.testing.assert_close(torch.tensor(row.logprobs)[own], expected, atol=tolerance, rtol=0)
        torch.testing.assert_close(trained, expected, atol=tolerance, rtol=0)


def scored(groups):
    """With rewards that differ within each group."""
    made = []
    for rows in groups:
        reward = np.linspace(0, 1, len(rows)) ** 2
        group = Group(tiny.tasks()[0], rows[0].prompt, tuple(map(episode, rows)), reward[:, None], reward, 0, 0)
        made.append(Scored(group, reward, reward, Objective().advantage(reward)))
    return made


def gradient(made):
    return torch.cat([weight.grad.flatten() for weight in made.model.parameters() if weight.requires_grad])


def gradient_error(made, groups):
    """The update's gradient against the policy gradient through transformers, as a share of its norm."""
    rewarded = scored(groups)
    tokens = accumulate_gradient(made, Objective(clip_low=1, clip_high=9), rewarded, 1)["tokens"]
    found = gradient(made)
    made.model.zero_grad()
    for rows, one in zip(groups, rewarded, strict=True):
        for row, advantage in zip(rows, one.advantage, strict=True):
            (-advantage * logprobs(made, row.prompt, row.tokens)[row.sampled].sum()).backward()
    expected = gradient(made) / tokens
    return ((found - expected).norm() / expected.norm()).item()
