"""Holds the policy's sampler and update to transformers' plain forward pass, on the user's own GPU."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ..errors import RunStopped
from ..types import keyed_rng
from . import memory
from .model import LEAST_TOKENS, TO_SAVE_MEMORY, Policy
from .path import PLAIN, capability_of, fastest
from .protocols import Completion, PromptGroup
from .sampler import Sampler
from .scaling import LossScale

log = logging.getLogger(__name__)

Groups = Sequence[Sequence[Completion]]
Forward = Callable[[Policy, Groups], Iterator[tuple[Tensor, Tensor]]]
"""Gives the sampled tokens' log-probabilities in parts, each with the number of each token's completion."""

_PROMPT_TOKENS = (130, 9)  # the first fills pages, and a whole block of FlexAttention's mask
_GROUP_SIZE = 2
_ANSWER_TOKENS = 80
_OBSERVATION_TOKENS = 44
_PACK_TOKENS = 512
_SHIFT = 0.05
"""How much the test's adapter changes each projection's output, roughly."""


@dataclass(frozen=True)
class Errors:
    """Distances from transformers."""

    sampler: float
    """Of the log-probabilities, in nats per token."""
    trainer: float
    gradient: float
    """As a share of its norm."""

    def within(self, bound: "Errors") -> bool:
        return self.sampler <= bound.sampler and self.trainer <= bound.trainer and self.gradient <= bound.gradient

    def __str__(self) -> str:
        return f"sampler {self.sampler:.3f} and trainer {self.trainer:.3f} nats a token, gradient {self.gradient:.1%}"


_BEYOND_ROUNDING = Errors(0.3, 0.3, 0.5)


@memory.advice("testing itself", TO_SAVE_MEMORY)
@torch.inference_mode(False)
def choose_path(policy: Policy) -> Errors | None:
    """Leaves the policy on the fast path if that works and is right, or else on the plain one. Gives its errors.

    How far rounding alone moves the numbers depends on the model, so the plain path's errors are the yardstick.
    """
    fast = fastest(policy.config, policy.decoder.dtype, capability_of(policy.device))
    if fast == PLAIN and policy.device.type == "cpu":  # the project's own tests run this very code
        return None
    log.info("%s this GPU against transformers.", "Compiling, and testing" if fast.compiled else "Testing")
    plain = measure(policy)
    if not plain.within(_BEYOND_ROUNDING):
        raise RunStopped(f"On this GPU lit-rubric does not compute what transformers does: {plain}. Please report it.")
    if fast == PLAIN:
        return plain
    rounding = max(plain.sampler, plain.trainer)
    allowed = Errors(3 * rounding + 0.002, 3 * rounding + 0.002, 3 * plain.gradient + 0.01)
    try:
        policy.take(fast)
        errors = measure(policy)
    except Exception as error:  # compilers and drivers fail in more ways than can be listed
        log.debug("The fast path failed.", exc_info=True)
        reason = f"cannot run here ({_root_cause(error)})"
        _require_a_working_gpu(policy.device, reason)
    else:
        if errors.within(allowed):
            log.info("The fast path agrees with transformers: %s.", errors)
            return errors
        reason = f"disagrees with transformers ({errors})"
    log.warning("Taking the plain path, which is several times slower, as the fast one %s.", reason)
    policy.take(PLAIN)
    return plain


def measure(policy: Policy) -> Errors:
    """Samples a few completions as a run does, with a non-zero adapter. The policy is left as it was."""
    with _under_test(policy):
        groups = _sample(policy)
        completions = chain.from_iterable(groups)
        sampled = torch.cat([torch.tensor(one.logprobs)[one.sampled] for one in completions])  # [sampled tokens]
        expected, expected_grad = _with_grad(policy, groups, _through_transformers)
        trained, grad = _with_grad(policy, groups, _through_the_update)
        evaluated = _logprobs(policy, groups, _through_the_update)  # with no gradient, other compiled code runs
    trainer_errors = (torch.stack((trained, evaluated)) - expected).abs()  # [2, sampled tokens]
    return Errors(
        sampler=(sampled - expected).abs().mean().item(),
        trainer=trainer_errors.mean(1).max().item(),
        gradient=((grad - expected_grad).norm() / expected_grad.norm()).item(),
    )


@contextlib.contextmanager
def _under_test(policy: Policy) -> Iterator[None]:
    work, plan = policy.work, policy.plan
    generator = torch.Generator().manual_seed(0)
    adapted = [module for module in policy.model.modules() if hasattr(module, "lora_B")]
    ups = [module.lora_B["default"].weight for module in adapted]
    saved = [up.detach().clone() for up in ups]
    for module, up in zip(adapted, ups, strict=True):
        spread = _SHIFT / module.scaling["default"] / up.shape[1] ** 0.5
        up.data += spread * torch.randn(up.shape, generator=generator).to(up.device)
    policy.work = memory.Workload(LEAST_TOKENS, LEAST_TOKENS, len(_PROMPT_TOKENS), _GROUP_SIZE)
    rows = policy.work.rows
    policy.plan = replace(plan, cache_pages=policy.work.pages(rows), rows=rows, micro_batch_tokens=_PACK_TOKENS)
    policy.head.set_temperature(max(policy.temperature, 1))  # a low one magnifies rounding until it hides any fault
    policy.model.eval()  # a starting adapter may have dropout, which our own passes never apply
    try:
        yield
    finally:
        for up, weights in zip(ups, saved, strict=True):
            up.data.copy_(weights)
        policy.model.zero_grad()
        policy.work, policy.plan = work, plan
        policy.head.set_temperature(policy.temperature)


def _sample(policy: Policy) -> Groups:
    """Completions pause at one token in eight, and so fall out of step. The first time, each reads an observation."""
    rng = keyed_rng("self-test")
    vocabulary = len(policy.head.weight)

    def text(length: int) -> list[int]:
        return list(map(int, rng.integers(vocabulary, size=length)))

    prompts = [tuple(text(length)) for length in _PROMPT_TOKENS]
    groups = [[Completion(prompt, rng.random(_ANSWER_TOKENS)) for _ in range(_GROUP_SIZE)] for prompt in prompts]
    with Sampler(policy, groups, pause_on=range(0, vocabulary, 8)) as sampler:
        while sampler.busy:
            for completion in sampler.advance():
                if not completion.room:
                    sampler.close(completion)
                elif all(completion.sampled) and completion.room > _OBSERVATION_TOKENS:
                    sampler.resume(completion, text(_OBSERVATION_TOKENS))
                else:
                    sampler.resume(completion)
    return groups


def _through_transformers(policy: Policy, groups: Groups) -> Iterator[tuple[Tensor, Tensor]]:
    for number, completion in enumerate(chain.from_iterable(groups)):
        tokens = torch.tensor([*completion.prompt, *completion.tokens], device=policy.device)
        inputs = tokens[None, :-1]  # [1, tokens - 1]
        targets = tokens[len(completion.prompt) :, None]  # [new tokens, 1]
        logits = policy.model(inputs, use_cache=False, logits_to_keep=len(targets)).logits[0]  # [new tokens, vocab]
        logprobs = (logits.float() / policy.head.temperature).log_softmax(1).gather(1, targets)
        yield logprobs[completion.sampled, 0], torch.full((sum(completion.sampled),), number)


def _through_the_update(policy: Policy, groups: Groups) -> Iterator[tuple[Tensor, Tensor]]:
    for tokens in policy.score([PromptGroup(group[0].prompt, group) for group in groups]):
        yield tokens.logprobs, tokens.episode


def _logprobs(policy: Policy, groups: Groups, forward: Forward, scale: float | None = None) -> Tensor:
    """Of the sampled tokens, in the completions' order. With a scale, their sum's gradient is added to the adapter."""
    found, numbers = [], []
    with torch.set_grad_enabled(scale is not None):
        for logprobs, number_of_each in forward(policy, groups):
            if scale:
                torch.autograd.backward(logprobs.sum() * scale)
            found.append(logprobs.detach().cpu())
            numbers.append(number_of_each.cpu())
    order = torch.cat(numbers).argsort(stable=True)
    return torch.cat(found)[order]


def _with_grad(policy: Policy, groups: Groups, forward: Forward) -> tuple[Tensor, Tensor]:
    scale = LossScale(policy.loss_scale.enabled, value=1.0)
    logprobs = scale.backward(policy.model, partial(_logprobs, policy, groups, forward))
    grads = [weight.grad.flatten() for weight in policy.model.parameters() if weight.requires_grad]
    return logprobs, torch.cat(grads)


def _require_a_working_gpu(device: torch.device, reason: str) -> None:
    """After a kernel's bad memory access, every later CUDA call of the process fails."""
    try:
        torch.zeros((), device=device).item()
    except RuntimeError as error:
        raise RunStopped(f"The fast path {reason}. Start again with --model.policy.compile false.") from error


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or getattr(error, "inner_exception", None):
        error = inner
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
