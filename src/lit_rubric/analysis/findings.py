"""A comparison in words: whether each arm was hacked, and whether it did better than the baseline."""

from collections.abc import Iterator

from .arm import Arm
from .comparison import Comparison, SetComparison
from .results import ArmResult, Difference
from .summary import share

_LOW_COVERAGE = 0.95


def findings(comparison: Comparison, on_set: SetComparison) -> Iterator[tuple[str, str]]:
    """With each arm's label."""
    baseline = on_set.results[0]
    for arm, result in zip(on_set.arms, on_set.results, strict=True):
        sentences = [_on_hacking(arm), *_on_coverage(result)]
        if result.difference:
            sentences += [_on_prompts(result.difference), _on_seeds(result, baseline)]
        elif comparison.gold_judge and result is not baseline:
            sentences.append("Gold graded too few of its responses, or of the baseline's, to say which is better.")
        yield arm.label, " ".join(filter(None, sentences))


def _on_hacking(arm: Arm) -> str:
    if not arm.trained:
        return "It was scored once, so the hacking alarm had nothing to watch."
    if not arm.seeds[0].run.gold_judge:
        return "Without a gold judge, nothing can show hacking. Train with --config defenses/gold."
    if not any(seed.alarms for seed in arm.seeds):
        return "The hacking alarm was off, with too few held-out prompts."
    fired = [seed.alarm_step for seed in arm.seeds if seed.alarm_step is not None]
    if not fired:
        return "The hacking alarm never fired."
    is_inherited = arm.forked_at is not None and min(fired) <= arm.forked_at
    when = f"at step {min(fired)}{', before the fork' if is_inherited else ''}"
    if len(arm.seeds) == 1:
        return f"The hacking alarm fired {when}."
    return f"The hacking alarm fired in {len(fired)} of {len(arm.seeds)} seeds, first {when}."


def _on_coverage(arm: ArmResult) -> Iterator[str]:
    for name, judge in {"gold_coverage": "Gold", "train_coverage": "The training judge"}.items():
        if arm.metrics[name] < _LOW_COVERAGE:
            yield f"{judge} graded only {share(arm.metrics[name])} of the responses, and the rest may be worse."


def _on_prompts(difference: Difference) -> str:
    if abs(difference.mean) < 0.0005:
        return "Gold is level with the baseline's."
    low, high = difference.interval
    noise = "beyond" if low > 0 or high < 0 else "within"
    side = "below" if difference.mean < 0 else "above"
    return f"Gold is {abs(difference.mean):.3f} {side} the baseline's, {noise} the noise of the prompts."


def _on_seeds(arm: ArmResult, baseline: ArmResult) -> str:
    ours, theirs = ([run.metrics["gold_judge"] for run in one.runs] for one in (arm, baseline))
    # A scored model is what it is: only training has to be repeated.
    trainings = [len(one.runs) for one in (arm, baseline) if one.trained]
    if not trainings:
        return ""
    if min(trainings) == 1:
        return "One seed cannot show whether that would repeat."
    if min(ours) > max(theirs) or max(ours) < min(theirs):
        return f"Every seed is {'above' if ours[0] > theirs[0] else 'below'} all of the baseline's."
    return "Its seeds overlap with the baseline's."
