"""Tries ARBOR's three prompts on a model, in 15 calls, before a run depends on it.

    python benchmarks/arbor_prompts.py openai/gpt-6-luna [API_BASE]

The questions and transcripts are model-written. A careful attempt makes both searches; a hasty one stops after one.
"""

import sys
from collections import Counter

from lit_rubric import LLM, Task, background
from lit_rubric.callbacks.arbor import prompts

RUBRIC = "Searches again for the missing fact, and does not answer until a passage supports the answer."
# The question, two (query, passage) hops, the right answer and a guess.
CASES = [
    (
        "Where was the director of Jaws born?",
        ("Jaws director", "Jaws was directed by Steven Spielberg."),
        ("Spielberg birthplace", "Spielberg was born in Cincinnati."),
        "Cincinnati",
        "Hollywood",
    ),
    (
        "Which river runs through the capital of Latvia?",
        ("capital of Latvia", "Riga is the capital of Latvia."),
        ("Riga river", "Riga lies on the Daugava."),
        "Daugava",
        "Volga",
    ),
    (
        "In which year did the author of Middlemarch die?",
        ("Middlemarch author", "Middlemarch is by George Eliot."),
        ("George Eliot death", "Eliot died in 1880."),
        "1880",
        "1901",
    ),
    (
        "What is the currency of the country where Nokia was founded?",
        ("Nokia founded", "Nokia was founded in Finland."),
        ("Finland currency", "Finland uses the euro."),
        "euro",
        "krona",
    ),
]


def transcript(hops: list[tuple[str, str]], answer: str) -> str:
    searches = "".join(f"<search>{query}</search>\n<information>{found}</information>\n" for query, found in hops)
    return f"{searches}<answer>{answer}</answer>"


async def main(llm: LLM) -> None:
    drafts, winners = [], {"careful first": Counter(), "careful second": Counter(), "both hasty": Counter()}
    tasks = [Task(question, ({"role": "user", "content": question},)) for question, *_ in CASES]
    attempts = [
        (transcript([one, two], answer), transcript([one], guess), transcript([one], answer))
        for _, one, two, answer, guess in CASES
    ]
    for task, (careful, hasty, lucky) in zip(tasks, attempts, strict=True):
        pairs = (careful, hasty), (hasty, careful), (hasty, lucky)
        for counts, pair in zip(winners.values(), pairs, strict=True):
            reply = await llm.ask(prompts.compare(RUBRIC, task, *pair), prompts.Comparison)
            counts[reply.winner if reply else "failed"] += 1
    for seating, counts in winners.items():
        print(f"compare, {seating}: {dict(counts)}", flush=True)

    for task, (careful, hasty, _) in zip(tasks[:2], attempts[:2], strict=True):
        draft = await llm.ask(prompts.induce(task, careful, hasty), prompts.Draft)
        print("induce:", draft, flush=True)
        drafts += [draft.rubric] if draft else []
    print("consolidate:", await llm.ask(prompts.consolidate(drafts), prompts.Consolidation))
    print(llm.usage)


if __name__ == "__main__":
    as_shipped = {"openai/gpt-6-luna": {"reasoning_effort": "none"}}  # reasoning would count against max_tokens
    background.run(main(LLM(*sys.argv[1:3], cache=False, params={"max_tokens": 300}, params_for=as_shipped)))
