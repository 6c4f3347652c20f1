"""Reading ``manifest.toml``, and where each run's scores are kept."""

import json
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ensemble_plugins.io.atomic import to_json

MANIFEST = Path(__file__).with_name("manifest.toml")
RESULTS = Path(__file__).parents[1] / "results"


@dataclass(frozen=True)
class Arm:
    title: str
    config: str | None = None
    """The study's own by default."""
    options: list[str] = field(default_factory=list)
    seeds: int | None = None
    """The study's number by default."""
    against: str = "baseline"
    """The arm that its gain and its costs are counted from."""
    rival: bool = False
    """Whether it is the config's own rival of that name."""
    stock: bool = False
    """Whether it is the baseline of its config."""
    published: str = ""
    """The paper's figure for it."""
    changes: dict[str, Any] = field(default_factory=dict)
    """If any, the arm is the study's baseline with these overrides."""
    timm_as: str | None = None
    """The arm whose backbone, size, rate and epochs timm's own ``train.py`` takes for this one."""
    sets: list[str] | None = None
    """The study's by default."""


@dataclass(frozen=True)
class Study:
    """A config, its baseline and other arms, on some data sets."""

    name: str
    config: str
    metric: str
    sets: list[str]
    arms: dict[str, Arm]
    options: list[str] = field(default_factory=list)
    seeds: int = 3
    set_options: dict[str, list[str]] = field(default_factory=dict)
    """By a set's name, its further options."""
    split: str = "test"
    ceiling: int | None = None
    measures: dict[str, str] = field(default_factory=dict)
    """The title and the metric of each column, where one set has several scores."""
    widerface: bool = False
    """Whether the test adds WIDER FACE's heavily occluded faces."""
    title: str = ""
    """Its backbone and size, for a table of several studies."""
    side: int = 128
    """The short side of the copies of the images that it trains on."""
    unlabelled: bool = False
    """Whether the arms with teachers also get the set's unlabelled images."""
    alone: bool = False
    """Whether each arm is one ``train`` with no baseline, scored and timed as it is deployed."""
    results: Path = RESULTS

    @property
    def counts_trials(self) -> bool:
        """Whether every arm needs the trials of ``choose``. A classifier's only tune its rival."""
        return not self.config.startswith("classification/")

    @property
    def path(self) -> Path:
        """Has a line for each run. A later line takes the place of an earlier one."""
        return self.results / f"{self.name}.jsonl"

    def stored(self, data_set: str, arm: str, folder: str) -> dict[str, Any] | None:
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        start = json.dumps({"run": f"{data_set}/{arm}/{folder}"})[:-1]
        return next((json.loads(line) for line in reversed(lines) if line.startswith(start)), None)

    def store(self, data_set: str, arm: str, folder: str, scores: dict[str, Any]) -> None:
        self.results.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(to_json({"run": f"{data_set}/{arm}/{folder}", **scores}), file=file)


def read_manifest(path: Path = MANIFEST, results: Path = RESULTS) -> dict[str, Study]:
    studies = {}
    for name, study in tomllib.loads(path.read_text("utf-8")).items():
        arms = {key: Arm(**arm) for key, arm in study.pop("arms").items()}
        studies[name] = Study(name, arms=arms, results=results, **study)
    return studies
