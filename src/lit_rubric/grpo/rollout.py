"""Drives an environment through the sampler, and sends each episode to be graded as soon as it ends."""

import contextvars
from collections.abc import Iterator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..envs.base import Environment
from ..judges.base import Judge
from ..policy.chat import Chat
from ..policy.protocols import Completion, Generation, TokenGenerator
from ..types import Answer, Batch, Episode, Group, Observation, Task, keyed_rng
from .grading import Grading

_REMOTE_THREADS = 32


@dataclass(frozen=True)
class Pending:
    """A sampled batch whose verdicts may still be on their way."""

    batch: Batch
    seed: int
    prompts: list[tuple[int, ...]]
    episodes: list[tuple[Episode, ...]]
    grading: Grading

    def groups(self) -> tuple[Group, ...]:
        groups = []
        for task, prompt, episodes in zip(self.batch.tasks, self.prompts, self.episodes, strict=True):
            verdicts, outcome = self.grading.results(task, [episode.answer for episode in episodes])
            groups.append(Group(task, prompt, episodes, verdicts, outcome, self.batch.step, self.seed))
        return tuple(groups)

    def state_dict(self) -> dict[str, Any]:
        episodes = [[_plain(episode) for episode in group] for group in self.episodes]
        return {"step": self.batch.step, "episodes": episodes, "verdicts": self.grading.arrived()}


def _plain(episode: Episode) -> dict[str, Any]:
    """Plain containers. `asdict` would copy every token one by one."""
    stats = {name: float(value) for name, value in episode.answer.stats.items()}
    answer = replace(episode.answer, stats=stats)
    saved = (name for name in episode.__slots__ if name != "raw")  # the tokens give that
    return {name: getattr(episode, name) for name in saved} | {"answer": asdict(answer)}


@dataclass
class _Dialogue:
    """An episode under way, as text."""

    task: Task
    turns: list[str] = field(default_factory=list)
    transcript: str = ""
    turn_start: int = 0
    """Where in the completion's tokens the current turn begins."""


@dataclass
class Rollouts:
    policy: TokenGenerator
    chat: Chat
    env: Environment
    judge: Judge | None
    max_new_tokens: int

    def __post_init__(self) -> None:
        self._pause_on = self.chat.end_tokens | self.chat.tokens_that_may_end(self.env.stops)
        # On a CPU, completions rejoin at fixed points, so that a run repeats bit for bit. A GPU's runs never do.
        self._overlap = self.env.remote or self.policy.device.type != "cpu"

    def start(self, batch: Batch, group_size: int, seed: int, *key: int | str) -> Pending:
        """Samples the batch. `seed` and `key` alone decide its random numbers."""
        prompts = self._prompts(batch)
        groups: list[list[Completion]] = []
        dialogues: dict[Completion, _Dialogue] = {}
        for index, (task, prompt) in enumerate(zip(batch.tasks, prompts, strict=True)):
            uniforms = keyed_rng(seed, *key, index, task.id).random((group_size, self.max_new_tokens))
            group = [Completion(prompt, own) for own in uniforms]
            groups.append(group)
            dialogues |= {completion: _Dialogue(task) for completion in group}

        grading = Grading(self.judge, self.env.verify)
        episode_of: dict[Completion, Episode] = {}
        try:
            with self.policy.generate(groups, self._pause_on) as generation:
                for completion, episode in self._episodes(generation, dialogues):
                    episode_of[completion] = episode
                    grading.submit(dialogues[completion].task, episode.answer)
        except BaseException:
            grading.cancel()  # nothing else holds it, so its verdicts would be paid for and never read
            raise
        episodes = [tuple(episode_of[completion] for completion in group) for group in groups]
        return Pending(batch, seed, prompts, episodes, grading)

    def restore(self, batch: Batch, seed: int, state: dict[str, Any]) -> Pending:
        grading = Grading(self.judge, self.env.verify)
        grading.restore(state["verdicts"])
        episodes = [tuple(map(self._restore_episode, group)) for group in state["episodes"]]
        return Pending(batch, seed, self._prompts(batch), episodes, grading)

    def _prompts(self, batch: Batch) -> list[tuple[int, ...]]:
        return [self.chat.prompt(task.messages) for task in batch.tasks]

    def _restore_episode(self, saved: dict[str, Any]) -> Episode:
        rebuilt: dict[str, Any] = {"answer": Answer(**saved["answer"]), "raw": self.chat.raw(saved["tokens"])}
        return Episode(**saved | rebuilt)

    def _episodes(
        self, generation: Generation, dialogues: dict[Completion, _Dialogue]
    ) -> Iterator[tuple[Completion, Episode]]:
        """Lets the policy and the environment take turns, and gives each episode as it ends."""
        replies: dict[Completion, Future[Sequence[int] | Episode]] = {}
        with ThreadPoolExecutor(_REMOTE_THREADS if self.env.remote else 1) as threads:
            while generation.busy or replies:
                paused = generation.advance() if generation.busy else []
                for completion in paused:
                    dialogue = dialogues[completion]
                    turn = self.chat.visible(completion.tokens[dialogue.turn_start :], first_turn=not dialogue.turns)
                    if self._is_last(completion) or any(stop in turn for stop in self.env.stops):
                        replies[completion] = threads.submit(
                            contextvars.copy_context().run, self._reply, completion, dialogue, turn
                        )
                    else:  # its token might have ended a stop, and did not
                        generation.resume(completion)

                if not self._overlap:
                    wait(replies.values(), return_when=ALL_COMPLETED)
                elif not generation.busy:
                    wait(replies.values(), return_when=FIRST_COMPLETED)

                answered = [completion for completion, future in replies.items() if future.done()]
                for completion in answered:
                    reply = replies.pop(completion).result()
                    if isinstance(reply, Episode):
                        generation.close(completion)
                        yield completion, reply
                    else:
                        generation.resume(completion, reply)

    def _is_last(self, completion: Completion) -> bool:
        return completion.last in self.chat.end_tokens or not completion.room

    def _reply(self, completion: Completion, dialogue: _Dialogue, turn: str) -> Sequence[int] | Episode:
        """The observation's tokens, or the finished episode."""
        dialogue.turns.append(turn)
        dialogue.transcript += turn
        last = self._is_last(completion)
        truncated = last and completion.last not in self.chat.end_tokens
        reply = self.env.step(dialogue.task, tuple(dialogue.turns), last)
        if isinstance(reply, Observation) and not last:
            observation = self.chat.plain(reply.text)
            if len(observation) < completion.room:
                dialogue.transcript += reply.text
                dialogue.turn_start = len(completion.tokens) + len(observation)
                return observation
            # It leaves no room to write on, so this turn was the last after all.
            truncated = True
            reply = self.env.step(dialogue.task, tuple(dialogue.turns), True)
        return Episode(
            tokens=tuple(completion.tokens),
            logprobs=tuple(completion.logprobs),
            sampled=tuple(completion.sampled),
            entropy=completion.entropy,
            transcript=dialogue.transcript,
            answer=reply if isinstance(reply, Answer) else Answer("", valid=False),
            truncated=truncated,
            raw=self.chat.raw(completion.tokens),
        )
