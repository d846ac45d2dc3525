"""What the run's API models have cost, across resumes, and the budget for it."""

from collections import Counter
from dataclasses import asdict

from ..errors import RunStopped, require
from ..judges.client import LLM


class Ledger:
    def __init__(self, budget: float | None) -> None:
        self._budget = budget
        self.clients: dict[str, LLM] = {}
        self._earlier: dict[str, dict[str, float]] = {}
        self._reported: dict[str, dict[str, float]] = {}

    def track(self, name: str, source: object) -> None:
        """Counts an `LLM`, or a judge that has one as `llm`, under judge/<name>/. Other judges cost nothing."""
        llm = getattr(source, "llm", source)
        if isinstance(llm, LLM) and llm not in self.clients.values():
            require(
                self._budget is None or llm.priced,
                f"model.budget needs the price of {llm.model}: set its input_price and output_price.",
            )
            self.clients[f"{name}_{len(self.clients)}" if name in self.clients else name] = llm

    @property
    def dollars(self) -> float:
        return sum(usage["dollars"] for usage in self.state_dict().values())

    def check_budget(self) -> None:
        if self._budget is not None and self.dollars >= self._budget:
            spent = f"The judges have cost ${self.dollars:.2f}, and model.budget is ${self._budget:.2f}."
            raise RunStopped(f"{spent} To go on, resume with a higher --model.budget.")

    def figures(self) -> dict[str, float]:
        """Running totals, and the mean latency since the last time."""
        figures: dict[str, float] = {}
        for name, usage in self.state_dict().items():
            before, self._reported[name] = Counter(self._reported.get(name)), usage
            figures |= {f"judge/{name}/{key}": value for key, value in usage.items() if key != "seconds"}
            if calls := usage["calls"] - before["calls"]:
                figures[f"judge/{name}/latency"] = (usage["seconds"] - before["seconds"]) / calls
        return figures

    def state_dict(self) -> dict[str, dict[str, float]]:
        return {
            name: {key: value + self._earlier.get(name, {}).get(key, 0) for key, value in asdict(llm.usage).items()}
            for name, llm in self.clients.items()
        }

    def load_state_dict(self, state: dict[str, dict[str, float]]) -> None:
        # A client that served an earlier fit in this process has those calls on its own account too.
        own = {name: Counter(asdict(llm.usage)) for name, llm in self.clients.items()}
        self._earlier = {name: {k: v - own[name][k] for k, v in state[name].items()} for name in state.keys() & own}
        self._reported = dict(state)
