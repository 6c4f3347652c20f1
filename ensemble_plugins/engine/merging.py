"""From several trained members to one model, by averaging, by distillation or both."""

import copy
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.runner.checkpoint import weights_to_cpu

from ensemble_plugins.core import averaging
from ensemble_plugins.engine.batch_norm import refresh_statistics
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.config import overridden
from ensemble_plugins.engine.evaluate import Answers, Bench, headline
from ensemble_plugins.engine.fit import config_errors, fit, save, trainer_for
from ensemble_plugins.engine.job import lower_is_better
from ensemble_plugins.engine.machine import set_precision
from ensemble_plugins.engine.merge_plan import Plan
from ensemble_plugins.engine.merger import Merger
from ensemble_plugins.engine.runner import FINAL, DivergedError
from ensemble_plugins.engine.workdir import STAGES
from ensemble_plugins.io.weights import plain

START = "start.pth"


class Judge:
    """Scores checkpoints on validation, each on the bench that ``bench_of`` gives for it."""

    def __init__(self, bench_of: Callable[[Checkpoint], Bench], metric: str) -> None:
        self.bench_of, self.metric = bench_of, metric
        self.sign = -1 if lower_is_better(metric) else 1
        self.scores: dict[str, dict[str, float]] = {}

    def _record(self, name: str, bench: Bench, answers: Answers) -> float:
        self.scores[name] = bench.scores(answers)
        if is_main_process():
            value = headline(self.scores[name], self.metric)
            print(f"validate {name}: {self.metric} {value:.4f}", file=sys.stderr)
        return self.merit(name)

    def merit(self, name: str) -> float:
        return self.sign * headline(self.scores[name], self.metric)

    def one(self, name: str, checkpoint: Checkpoint) -> float:
        bench = self.bench_of(checkpoint)
        return self._record(name, bench, bench.answers(checkpoint, name))

    def members(self, members: dict[str, Checkpoint]) -> list[float]:
        """Score each member, and their true ensemble."""
        answers = []
        for name, member in members.items():
            bench = self.bench_of(member)
            answers.append(bench.answers(member, name))
            self._record(name, bench, answers[-1])
        self._record("true ensemble", bench, bench.together(answers))
        return [*map(self.merit, members)]


class _TeachHook(Hook):
    priority = "LOW"

    def __init__(self, teach: Callable[[Any], None]) -> None:
        self.teach = teach

    def before_train(self, runner: Runner) -> None:
        self.teach(runner.model.module if runner.distributed else runner.model)


class Merging:
    """The runs and averages of one merge, each in a folder of its own, and what they cost."""

    def __init__(
        self, merger: Merger, config: Config | None, work_dir: Path, device: str, title: str
    ) -> None:
        self.merger, self.config, self.device, self.title = merger, config, device, title
        self.folder, self.seconds = work_dir / STAGES, 0.0

    def run(
        self, name: str, config: Config, start: Checkpoint | None, hook: Hook | None = None
    ) -> Checkpoint:
        """Train a config from ``start``, unless that run is finished."""
        folder = self.folder / name
        if (folder / FINAL).exists():
            trained = Checkpoint.read(folder / FINAL)
        else:
            config = overridden(config, {"merge": None})
            if start is not None:
                config.load_from = str(save(start, folder / START).path)
            runner = trainer_for(config, folder, self.device, f"{self.title} {name}".strip())
            if hook:
                runner.register_hook(hook)
            trained = fit(runner)
        if is_main_process():
            (folder / START).unlink(missing_ok=True)
        self.seconds += trained.meta["train_seconds"]
        return trained

    def _preprocessing(self, member: Checkpoint) -> Any:
        stored = member.meta.get("preprocessing")
        return stored or getattr(self.merger.model_of(member), "preprocessing", None)

    def why_no_mean(self, members: Sequence[Checkpoint]) -> str | None:
        """Return what keeps these members' weights from being averaged, if anything does."""
        states, names = [m.state_dict for m in members], [str(m.path) for m in members]
        try:
            averaging.check_shapes(states, names)
            averaging.check_starts(states, names)
            if prefixes := self.merger.drawn_at_random:
                drawn = [{k: v for k, v in s.items() if k.startswith(prefixes)} for s in states]
                averaging.check_starts(drawn, names, least_layers=1)
        except ValueError as error:
            return str(error)
        first, *others = map(self._preprocessing, members)
        if odd := [name for name, own in zip(names[1:], others, strict=True) if own != first]:
            return f"{names[0]} and {odd[0]} normalise their images differently: distil them"
        return None

    def mean(self, members: Sequence[Checkpoint]) -> Checkpoint:
        """Average the weights, and measure batch norm again if there is data."""
        started, first = time.monotonic(), members[0]
        state = averaging.mean_state([member.state_dict for member in members])
        meta = {key: first.meta[key] for key in first.meta.keys() - {"calibration", "validation"}}
        mean = Checkpoint(first.path, {"meta": meta, "state_dict": state})
        if self.config is not None and len(members) > 1:
            config, model = copy.deepcopy(self.config), self.merger.model_of(mean).to(self.device)
            set_precision(config, self.device)
            refresh_statistics(model, config)
            mean.content["state_dict"] = dict(weights_to_cpu(model.state_dict()))
        self.seconds += time.monotonic() - started
        return mean

    def _distilled(
        self, start: Checkpoint, teachers: Sequence[Checkpoint], plan: Plan
    ) -> Checkpoint:
        assert self.config is not None

        def teach(student: Any) -> None:
            models = [self.merger.model_of(teacher).to(self.device) for teacher in teachers]
            with config_errors():
                self.merger.teach(student, models, **plan.teaching)

        return self.run("student", plan.student_config(self.config), start, _TeachHook(teach))

    def merge(
        self, members: Sequence[Checkpoint], plan: Plan, judge: Judge | None, *, distil: bool
    ) -> Checkpoint:
        """Return one model. With a judge it is the best that was made, a member if need be."""
        fault = self.why_no_mean(members)
        if fault and not distil:
            raise DivergedError(fault)  # which a tuning trial survives
        if fault and is_main_process():
            print(f"The student starts from {members[0].path}, since {fault}", file=sys.stderr)
        made = {f"member {number}": member for number, member in enumerate(members)}
        alone, chosen = judge.members(made) if judge else [], "member 0"

        def add(name: str, checkpoint: Checkpoint) -> float:
            made[name] = checkpoint
            return judge.one(name, checkpoint) if judge else 0

        def average(kept: list[int]) -> float:
            everyone = len(kept) == len(members)
            name = "average" if everyone else f"average of {', '.join(map(str, sorted(kept)))}"
            if judge and name in made:
                return judge.merit(name)
            return add(name, self.mean([members[number] for number in kept]))

        def best(names: Sequence[str]) -> str:  # of equals, the one made last
            return max(reversed(names), key=judge.merit) if judge else names[-1]

        if not fault:
            if judge:
                averaging.greedy_choice(alone, average)
            average([*range(len(members))])
            chosen = best([*made])
        if distil:
            add("distilled", self._distilled(made[chosen], members, plan))
            chosen = best([*made])
        record: dict[str, Any] = {"members": len(members), "result": chosen}
        record |= {"validation": judge.scores} if judge else {}
        meta = {**plain(made[chosen].meta), "merge": record, "train_seconds": self.seconds}
        return Checkpoint(made[chosen].path, {"meta": meta, "state_dict": made[chosen].state_dict})

    def rehearse(self, config: Config, plan: Plan, runner: Runner) -> None:
        """Build what the later runs need, so that a bad setting shows before the first one."""
        runs = [
            plan.member_config(config, 0, n) for n in range(min(plan.members, len(plan.variations)))
        ]
        for run in [*runs, *([plan.student_config(config)] if plan.distils else [])]:
            if run.model != runner.cfg.model:
                runner.build_model(run.model)
            if run.train_dataloader != runner.cfg.train_dataloader:
                runner.build_dataloader(run.train_dataloader)
        if plan.distils:
            student, teacher = (runner.build_model(runner.cfg.model) for _ in range(2))
            self.merger.teach(student, [teacher], **plan.teaching)

    def train(self, config: Config, plan: Plan, judge: Judge | None) -> Checkpoint:
        """Train the members that ``plan`` asks for from one start, and merge them."""
        merger = self.merger
        start = self.run("start", plan.start_config(merger.without_branches(config)), None)
        for round in range(plan.rounds):
            members = []
            for number in range(plan.members):
                member = plan.member_config(config, round, number)
                name = member_folder(plan, round, number)
                members += merger.branches_of(
                    self.run(name, member, merger.branch_out(start, member))
                )
            start = self.merge(
                members, plan, judge, distil=plan.distils and round == plan.rounds - 1
            )
        return start


def member_folder(plan: Plan, round: int, number: int) -> str:
    return f"round{round}-member{number}" if plan.rounds > 1 else f"member{number}"
