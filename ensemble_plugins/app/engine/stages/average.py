"""Averaging the weights of a merge's members: a model soup."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine.runner.checkpoint import weights_to_cpu

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.metrics import headline, sign_of
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.batch_norm import refresh_statistics
from ensemble_plugins.app.engine.runner.hooks.divergence import DivergedError
from ensemble_plugins.app.engine.scoring import Outputs, validation_scorer
from ensemble_plugins.core import averaging
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.weights import plain


class Candidates:
    """The models that a merge may end with, and their validation scores if it compares them."""

    def __init__(self, run: Run, scores: dict[str, Any] | None = None) -> None:
        self.metric, self.scores = run.metric, dict(scores or {})
        self.scorer = validation_scorer(run) if run.plan and run.plan.validates else None
        self.models: dict[str, Checkpoint] = {}

    def record(self, name: str, outputs: Outputs) -> None:
        assert self.scorer
        self.scores[name] = self.scorer.score(outputs)
        say(f"validate {name}: {self.metric} {headline(self.scores[name], self.metric):.4f}")

    def add(self, name: str, model: Checkpoint) -> Outputs:
        self.models[name] = model
        if not self.scorer:
            return []
        self.record(name, outputs := self.scorer.predict(model, name))
        return outputs

    def merit(self, name: str) -> float:
        return sign_of(self.metric) * self.scores[name][self.metric] if self.scorer else 0

    def best(self, members: Sequence[Checkpoint], seconds: float) -> Checkpoint:
        """Return the best model. Of equals, it is the one that was added last."""
        name = max(reversed(self.models), key=self.merit)
        record: dict[str, Any] = {"members": len(members), "result": name}
        record["checkpoints"] = [member.path.name for member in members]
        record |= {"validation": self.scores} if self.scorer else {}
        model = self.models[name]
        meta = {**plain(model.meta), "merge": record, "train_seconds": seconds}
        return Checkpoint(
            model.path, {"meta": meta, "state_dict": model.state_dict}, tuple(members)
        )


def why_no_average(run: Run, members: Sequence[Checkpoint]) -> str | None:
    """Return what keeps these members' weights from being averaged, if anything does."""
    states, names = [m.state_dict for m in members], [str(m.path) for m in members]
    try:
        averaging.check_shapes(states, names)
        averaging.check_starts(states, names)
        new = [{k: v for k, v in s.items() if k.startswith(run.job.new_layers)} for s in states]
        averaging.check_starts(new, names, least_layers=1)
    except ValueError as error:
        return str(error)
    first, *others = map(run.job.preprocessing, members)
    for name, own in zip(names[1:], others, strict=True):
        if odd := sorted(key for key in {*first, *own} if first.get(key) != own.get(key)):
            return (
                f"{names[0]} and {name} prepare their images differently ({odd[0]} is "
                f"{first.get(odd[0])} and {own.get(odd[0])}): train them alike, or distil them"
            )
    return None


def _mean(run: Run, members: Sequence[Checkpoint]) -> Checkpoint:
    """Average the weights, and measure batch norm again if there is data."""
    first, state = members[0], averaging.mean_state([member.state_dict for member in members])
    meta = {key: first.meta[key] for key in first.meta.keys() - {"calibration", "validation"}}
    mean = Checkpoint(first.path, {"meta": meta, "state_dict": state})
    if run.splits and len(members) > 1:
        model = run.job.load_model(mean).to(run.device)
        refresh_statistics(run.job, model, run.config)
        mean = replace(
            mean, content={"meta": meta, "state_dict": dict(weights_to_cpu(model.state_dict()))}
        )
    return mean


def average(run: Run, trained: Checkpoint) -> Checkpoint:
    """Return the members' mean. A greedy merge returns the best of the means and the members."""
    if not (plan := run.plan) or not (members := trained.members):
        return trained
    if (fault := why_no_average(run, members)) and not plan.distils:
        raise DivergedError(fault)  # which a tuning trial survives
    candidates, seconds = Candidates(run), trained.meta.get("train_seconds", 0.0)
    outputs = [candidates.add(f"member {number}", model) for number, model in enumerate(members)]
    if candidates.scorer:
        candidates.record("true ensemble", candidates.scorer.combine(outputs))
    if fault:  # the student has the first member's architecture, and starts from the best such
        say(f"The student starts from one member, since {fault}")
        kinds = {
            name: (model.config["model"], run.job.preprocessing(model))
            for name, model in candidates.models.items()
        }
        alike = {k: m for k, m in candidates.models.items() if kinds[k] == kinds["member 0"]}
        candidates.models = dict(reversed(alike.items()))
        return candidates.best(members, seconds)

    def try_mean(kept: list[int]) -> float:
        nonlocal seconds
        listed = "" if len(kept) == len(members) else f" of {', '.join(map(str, sorted(kept)))}"
        if (name := f"average{listed}") not in candidates.models:
            started = time.monotonic()
            mean = _mean(run, [members[number] for number in kept])
            seconds += time.monotonic() - started
            candidates.add(name, mean)
        return candidates.merit(name)

    if candidates.scorer:
        averaging.greedy_choice([*map(candidates.merit, candidates.models)], try_mean)
    try_mean([*range(len(members))])
    return candidates.best(members, seconds)
