"""The manual's tables, from the committed scores.

A page marks one with ``<!-- KIND STUDY ... -->`` and ``<!-- end -->``.
KIND names a function here. In a table of one study, further names choose among its sets.
"""

import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.suite.manifest import Study
from ensemble_plugins.app.engine.compare.statistics import paired_gain, share_kept

_ROOT = Path(__file__).parents[2]
PAGES = [_ROOT / "README.md", _ROOT / "docs/results.md"]
_ACRONYMS = {"bccd": "BCCD", "cifar10": "CIFAR-10", "fddb": "FDDB"}
_PUBLISHED = Path(__file__).with_name("published.toml")
_BACKBONES = {
    "convnext_tiny.fb_in22k": "ConvNeXt-T",
    "efficientnet_b0.ra_in1k": "EfficientNet-B0",
    "mobilenetv3_small_100.lamb_in1k": "MobileNetV3-small",
    "mobilenetv4_conv_small.e2400_r224_in1k": "MobileNetV4-small",
    "resnet18.a1_in1k": "ResNet-18",
    "vit_small_patch14_dinov2.lvd142m": "DINOv2-S",
}
Runs = dict[str, list[dict[str, Any]]]
Rows = list[list[str]]


def _runs(study: Study, arm: str) -> Runs:
    """Return an arm's runs on the sets that it has begun, for the seeds that all of those have."""
    seeds = range(study.arms[arm].seeds or study.seeds)
    runs = {
        name: [*takewhile(bool, (study.stored(name, arm, f"seed{seed}") or {} for seed in seeds))]
        for name in study.sets
    }
    for name, own in runs.items() if study.counts_trials else ():
        trials = (study.stored(name, "choice", f"trial{number}") for number in count())
        choosing = sum(trial["train_seconds"] for trial in takewhile(bool, trials) if trial)
        own[:] = [run | {"train_seconds": run["train_seconds"] + choosing} for run in own]
    finished = min((len(own) for own in runs.values() if own), default=0)
    return {name: own[:finished] for name, own in runs.items() if own}


def _arms(study: Study) -> dict[str, Runs]:
    """Return the arms that have runs, as does the one that each is judged against."""
    begun = {arm: runs for arm in study.arms if (runs := _runs(study, arm))}
    return {arm: runs for arm, runs in begun.items() if study.arms[arm].against in begun}


def _titles(study: Study) -> list[str]:
    names = (name.rpartition("_")[2] for name in study.sets)
    return [_ACRONYMS.get(name, name.capitalize()) for name in names]


def _seeds(runs: Runs) -> int:
    return min(map(len, runs.values()))


def _on(runs: Runs, sets: Iterable[str]) -> Runs:
    return {name: runs[name] for name in sets}


def _ceiling(study: Study) -> Runs:
    stored = {name: study.stored(name, "ceiling", f"of{study.ceiling}") for name in study.sets}
    return {name: [run] for name, run in stored.items() if run} if all(stored.values()) else {}


def _by_seed(runs: Runs, key: str) -> list[float]:
    """Return the mean over the sets, for each seed."""
    return [fmean(run[key] for run in seed) for seed in zip(*runs.values(), strict=True)]


def _gain(metric: str, ours: Runs, theirs: Runs) -> str:
    scores = [_by_seed(runs, metric) for runs in (ours, _on(theirs, ours))]
    seeds = min(map(len, scores))
    gain = paired_gain(scores[0][:seeds], scores[1][:seeds], metric)
    ends = " to ".join(f"{100 * end:+.1f}" for end in gain["interval"] or ())
    return f"{100 * gain['mean']:+.1f}" + (f" ({ends})" if ends else "")


def _cost(key: str, runs: Runs, single: Runs) -> str:
    # The least over the seeds, since other work on a machine only ever adds time.
    ours, theirs = ([min(run[key] for run in a[name]) for name in runs] for a in (runs, single))
    ratio = sum(ours) / sum(theirs)
    return f"{ratio:.{2 if ratio < 10 else 0}f}\N{MULTIPLICATION SIGN}"


def _scores(study: Study, runs: Runs) -> list[str]:
    means = {name: 100 * fmean(run[study.metric] for run in own) for name, own in runs.items()}
    cells = [f"{means[name]:.1f}" if name in means else "not run" for name in study.sets]
    overall = f"{fmean(means.values()):.1f}" if len(means) == len(cells) else ""
    return [*cells, overall] if cells[1:] else cells


def _table(study: Study, arms: dict[str, Runs]) -> Rows:
    base = arms["baseline"]
    sets = _titles(study) + ["Mean"] * (len(study.sets) > 1)
    rows = [["Recipe", "Seeds", *sets, "Gain", "Training", "Inference"]]
    for arm, runs in arms.items():
        is_single = any(other.against == arm for other in study.arms.values())
        single = runs if is_single else arms[study.arms[arm].against]
        costs = [_cost(key, runs, single) for key in ("train_seconds", "flops")]
        gain = "" if is_single else _gain(study.metric, runs, single)
        seeds = str(_seeds(runs))
        if runs.keys() != base.keys():
            raise ValueError(f"{study.name}: {arm} has not run on the sets that its baseline has")
        rows.append([study.arms[arm].title, seeds, *_scores(study, runs), gain, *costs])
    if ceiling := _ceiling(study):
        lead = fmean(_by_seed(ceiling, study.metric)) - fmean(_by_seed(base, study.metric))
        title, cost = (
            f"ceiling: {study.ceiling} baselines together",
            f"{study.ceiling}\N{MULTIPLICATION SIGN}",
        )
        rows.append([title, "1", *_scores(study, ceiling), f"{100 * lead:+.1f}", cost, cost])
    return rows


def _teacher_rows(study: Study, base: Runs) -> Rows:
    """Each teacher's own score, and their committee's. One that got no weight is not in that."""
    stored = {name: study.stored(name, "teachers", "scores") for name in base}
    by_title: dict[str, Runs] = defaultdict(dict)
    for name, scores in stored.items():
        for each in scores["members"] if scores else ():
            by_title[f"*teacher: {_BACKBONES.get(each['name'], each['name'])}*"][name] = [each]
        if scores and scores["committee"]:
            by_title["*ceiling: the committee of teachers*"][name] = [scores["committee"]]
    rows = []
    for title, runs in by_title.items():
        lead = fmean(_by_seed(runs, study.metric)) - fmean(_by_seed(_on(base, runs), study.metric))
        cost = _cost("flops", runs, base)
        rows.append([title, "", *_scores(study, runs), f"{100 * lead:+.1f}", "", cost])
    return rows


def mean_scores(study: Study, arm: str) -> dict[str, float]:
    """Return an arm's mean on each set, in points."""
    runs, titles = _runs(study, arm), dict(zip(study.sets, _titles(study), strict=True))
    return {titles[name]: 100 * fmean(r[study.metric] for r in own) for name, own in runs.items()}


def scores(study: Study) -> Rows:
    return _table(study, _arms(study))


def taught(study: Study) -> Rows:
    """The scores, and below them the teachers' own."""
    return scores(study) + _teacher_rows(study, _arms(study)["baseline"])


def reproduced(study: Study) -> Rows:
    """Each arm's scores and its gain, beside the paper's figures."""
    arms = _arms(study)
    rows = [["Method", "Published", "Seeds", *study.measures, "Gain here"]]
    for arm, runs in arms.items():
        means = {key: fmean(_by_seed(runs, key)) for key in study.measures.values()}
        cells = [
            f"{100 * v:.1f}" if key == study.metric else f"{v:.3f}" for key, v in means.items()
        ]
        gain = "" if arm == "baseline" else _gain(study.metric, runs, arms["baseline"])
        about = study.arms[arm]
        rows.append([about.title, about.published, str(_seeds(runs)), *cells, gain])
    return rows


def alone(study: Study) -> Rows:
    """The default's scores by several measures."""
    runs = _runs(study, "ensemble")
    cells = [f"{100 * fmean(_by_seed(runs, key)):.1f}" for key in study.measures.values()]
    row = [study.arms["ensemble"].title, str(_seeds(runs)), *cells]
    return [["Recipe", "Seeds", *study.measures], row]


def headline(study: Study) -> Rows:
    """The default and the single models that it is judged against."""
    shown = {"ensemble", "baseline", *(name for name, arm in study.arms.items() if arm.rival)}
    return _table(study, {arm: runs for arm, runs in _arms(study).items() if arm in shown})


def gains(study: Study) -> Rows:
    """The default's lead on each set."""
    arms, ceiling = _arms(study), _ceiling(study)
    ours, groups = arms.pop("ensemble"), [*([name] for name in study.sets), study.sets]

    rows = [["The default's lead over", *_titles(study), "Mean"]]
    for arm, runs in arms.items():
        if _seeds(runs) > 1:
            cells = [_gain(study.metric, _on(ours, sets), runs) for sets in groups]
            rows.append([study.arms[arm].title, *cells])
    if ceiling:
        trios = [[_on(runs, sets) for runs in (ours, arms["baseline"], ceiling)] for sets in groups]
        means = [[fmean(_by_seed(runs, study.metric)) for runs in trio] for trio in trios]
        shares = [share_kept(a, b, c, study.metric) for a, b, c in means]
        cells = ["no gain" if share is None else f"{share:.0%}" for share in shares]
        rows.append(["share of the ceiling's gain that it keeps", *cells])
    return rows


def measures(study: Study) -> Rows:
    """Each arm's scores by several measures, and the default's lead over the repeated ones."""
    arms, keys = _arms(study), study.measures.values()

    def cells(runs: Runs) -> list[str]:
        return [f"{100 * fmean(_by_seed(runs, key)):.1f}" for key in keys]

    header, *body = _table(study, arms)
    rows = [[*header[:2], *study.measures, *header[-2:]]]
    for row, runs in zip(body, arms.values(), strict=False):
        rows.append([*row[:2], *cells(runs), *row[-2:]])
    ours = arms.pop("ensemble")
    for arm, runs in arms.items():
        if (seeds := min(_seeds(ours), _seeds(runs))) > 1:
            leads = [_gain(key, ours, runs) for key in keys]
            rows.append([f"*lead over {study.arms[arm].title}*", str(seeds), *leads, "", ""])
    return rows


def rates(study: Study) -> Rows:
    """Each backbone at the range test's rate, beside the best and worst of the given rates."""
    score = {arm: fmean(mean_scores(study, arm).values()) for arm in _arms(study)}
    rows = [["Backbone", "The range test's rate", "The best of five rates", "The worst"]]
    for arm in (arm for arm in score if arm != "baseline"):
        if tried := sorted(
            (a for a in score if study.arms[a].against == arm), key=score.__getitem__
        ):
            cells = [f"{score[a]:.1f} at {study.arms[a].title}" for a in (tried[-1], tried[0])]
            rows.append([study.arms[arm].title, f"{score[arm]:.1f}", *cells])
    return rows


def deployed_runs(study: Study, name: str) -> dict[str, dict[str, Any]]:
    """Return each arm's run on one set, of a study whose arms train alone."""
    return {arm: run for arm in study.arms if (run := study.stored(name, arm, "seed0"))}


def backbone_title(run: dict[str, Any]) -> str:
    return f"{_BACKBONES.get(run['backbone'], run['backbone'])}, {run['size']} px"


def budgets(study: Study) -> Rows:
    """Each run's backbone, and the time and score of the file that it deploys."""
    rows = [["Set", "Recipe", "Backbone", "ms", "Score"]]
    for name, title in zip(study.sets, _titles(study), strict=True):
        for arm, run in deployed_runs(study, name).items():
            taken = f"{run['milliseconds']:.1f}" + " in int8" * bool(run.get("int8"))
            cells = backbone_title(run), taken, f"{100 * run[study.metric]:.1f}"
            rows.append([title, study.arms[arm].title, *cells])
    return rows


def published(studies: dict[str, Study]) -> Rows:
    """Each published method, beside its paper's figure."""
    rows = [["Method", "Published", "Here", "Seeds", "Gain here"]]
    for title, name, arm, paper in tomllib.loads(_PUBLISHED.read_text("utf-8"))["rows"]:
        study = studies[name]
        ours, single = (_runs(study, each) for each in (arm, study.arms[arm].against))
        before, after = (
            100 * fmean(_by_seed(runs, study.metric)[: _seeds(ours)]) for runs in (single, ours)
        )
        here = f"{_titles(study)[0]}: {before:.1f} → {after:.1f}"
        rows.append([title, paper, here, str(_seeds(ours)), _gain(study.metric, ours, single)])
    return rows


def backbones(studies: dict[str, Study]) -> Rows:
    """The default on each of several backbones and sets, beside single models and fixed members."""
    columns = {"baseline": "Best dropout", "fixed": "Four fixed members"}
    rows = [["Backbone", "Set", *columns.values(), "The default", "Lead over fixed members"]]
    for study in studies.values():
        for name, title in zip(study.sets, _titles(study), strict=True):
            runs = {arm: _runs(replace(study, sets=[name]), arm) for arm in (*columns, "ensemble")}
            cells = [_scores(replace(study, sets=[name]), own)[0] for own in runs.values()]
            ours, fixed = runs["ensemble"], runs["fixed"]
            lead = _gain(study.metric, ours, fixed) if ours and fixed else ""
            rows += [[study.title, title, *cells, lead]] * bool(ours)
    return rows


def beside(studies: dict[str, Study]) -> Rows:
    """The first study's scores, and the main arm of each other one, on the same sets."""
    first, *others = studies.values()
    arms = _arms(first) | {other.name: _runs(other, "ensemble") for other in others}
    titles = first.arms | {other.name: other.arms["ensemble"] for other in others}
    return _table(replace(first, arms=titles), arms)


_KINDS: dict[str, Callable[[Study], Rows]] = {
    kind.__name__: kind
    for kind in (scores, taught, reproduced, alone, headline, gains, measures, rates, budgets)
}
_ACROSS_STUDIES = {kind.__name__: kind for kind in (published, backbones, beside)}


def with_tables(page: str, studies: dict[str, Study]) -> str:
    """Return the page with every marked table written anew."""

    def table(marked: re.Match[str]) -> str:
        kind, names = marked[2], marked[3].split()
        if kind in _ACROSS_STUDIES:
            header, *body = _ACROSS_STUDIES[kind](
                {name: studies[name] for name in names or studies}
            )
        else:
            study = studies[names[0]]
            header, *body = _KINDS[kind](replace(study, sets=names[1:] or study.sets))
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
        return "\n".join([marked[1], *lines, "<!-- end -->"])

    return re.sub(r"(<!-- (\w+)((?: \w+)*) -->).*?<!-- end -->", table, page, flags=re.DOTALL)
