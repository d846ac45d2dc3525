"""Notices when the sampler's log-probabilities drift from the update's by more than rounding explains."""

from dataclasses import dataclass

from ..policy.protocols import PromptGroup, TokenScorer
from .rollout import Pending
from .update import sampler_mismatch

_LEAST_BOUND = 0.15
"""In nats per token. docs/gpu.md has the measurements that these two come from."""
_TIMES_THE_SELF_TEST = 4
_FEW_TOKENS = 32
_PROBED_TOKENS = 256


@dataclass(frozen=True)
class MismatchGuard:
    policy: TokenScorer
    rounding: float
    """The sampler's error in the self-test, or 0 where none ran."""

    def fault(self, mismatch: float, tokens: float) -> str | None:
        """Why the run must stop, given the mean mismatch of tokens that the current adapter sampled."""
        bound = max(_LEAST_BOUND, _TIMES_THE_SELF_TEST * self.rounding)
        bound /= min(self.policy.temperature, 1)  # which magnifies the logits' rounding
        allowed = bound * (1 + _FEW_TOKENS / tokens)  # a single token may be off by several times the mean
        if mismatch <= allowed:
            return None
        remedy = "Resume with --model.policy.compile false." if self.policy.on_fast_path else "Please report it."
        return (
            f"The sampler's log-probabilities are {mismatch:.2f} nats a token from the update's, where rounding "
            f"explains {allowed:.2f}, so this batch was not trained on. {remedy}"
        )

    def probe(self, pending: Pending) -> str | None:
        """The same from a few episodes, for a batch whose update will come only after the adapter has changed."""
        probed = []
        tokens = 0
        # From the end, since those episodes are the likeliest to have been evicted and computed again.
        for prompt, episodes in zip(reversed(pending.prompts), reversed(pending.episodes), strict=True):
            probed.append(PromptGroup(prompt, episodes[-1:]))
            tokens += episodes[-1].length
            if tokens >= _PROBED_TOKENS:
                break
        return self.fault(sampler_mismatch(self.policy, probed), tokens)
