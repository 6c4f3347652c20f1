"""A run's folder: what it holds, and when it may be written again."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine import Config
from mmengine.dist import barrier, is_main_process

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.io.resized import keeping_copies
from ensemble_plugins.io.weights import write_weights

LAST, FINAL = "last.pth", "final.pth"
METRICS, DETAILS, SETTINGS = "metrics.json", "details.json", "settings.json"
PICTURES = "pictures"
"""A folder of PNG files that a hook drew, which a comparison's report shows."""
STAGES = "stages"
"""Holds a folder for each run of a merge."""
BUDGET, CEILING, CHOICE = "budget.json", "ceiling.json", "choice.json"
REPORT = "report.html"
_OUR_PAGE = b'<meta name="generator" content="ensemble-plugins">'


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}): pass --overwrite") from None


def read_details(work_dir: Path) -> Any:
    return read_json(work_dir / DETAILS) if (work_dir / DETAILS).exists() else None


def log_folders(work_dir: Path) -> list[Path]:
    """Return the Runner's folders, one for each start, oldest first."""
    return sorted(work_dir.glob("[0-9]" * 8 + "_" + "[0-9]" * 6))


@contextmanager
def locked(work_dir: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        if is_main_process():
            work_dir.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(work_dir / ".lock", timeout=0))
            except Timeout:
                raise FileExistsError(
                    f"another run is using {work_dir}: wait for it, or pass another --work-dir"
                ) from None
        barrier()
        with keeping_copies(work_dir):
            yield


def name_of_dump(config: Config, work_dir: Path) -> str | None:
    """Return the config's file name, unless the Runner's copy would replace a user's file."""
    if config.filename is None:
        return None
    dump = work_dir / Path(config.filename).name
    if dump.exists():
        is_source = Path(config.filename).exists() and dump.samefile(config.filename)
        if is_source or b"\nexperiment_name = " not in dump.read_bytes():
            return None
    return config.filename


def has_results(work_dir: Path) -> bool:
    folders = [work_dir, *work_dir.glob(f"{STAGES}/*")]
    return any((folder / name).exists() for folder in folders for name in (LAST, FINAL, METRICS))


def refuse_foreign_files(work_dir: Path) -> None:
    """Refuse a folder in which a file of the user's has a name that a run writes."""
    settings = work_dir / SETTINGS
    ours = settings.exists() and b'"train_dataloader"' in settings.read_bytes()
    if (report := work_dir / REPORT).exists() and _OUR_PAGE not in report.read_bytes():
        raise FileExistsError(
            f"{report} is not a run's, and would be lost: pass another --work-dir"
        )
    for path in settings, work_dir / DETAILS:
        if path.exists() and not ours and (path == settings or not has_results(work_dir)):
            raise FileExistsError(
                f"{path} is not a run's, and would be lost: pass another --work-dir"
            )


def refuse_to_lose(path: Path, work_dir: Path) -> None:
    """Refuse an input that a new run in ``work_dir`` would remove or replace."""
    if any(path.resolve().is_relative_to(work_dir.resolve() / n) for n in (FINAL, LAST, STAGES)):
        raise FileExistsError(f"a run in {work_dir} would lose {path}: pass another --work-dir")


def refuse_results(work_dir: Path, *, resumable: bool = False) -> None:
    held = "a run: --resume it, or" if resumable else "results:"
    raise FileExistsError(
        f"{work_dir} already holds {held} pass --overwrite, or another --work-dir"
    )


def _results(work_dir: Path) -> list[Path]:
    """Return what runs wrote into the folder, and nothing else."""
    named = [work_dir / name for name in (METRICS, DETAILS, SETTINGS, CEILING, FINAL, LAST)]
    logs = [folder for folder in log_folders(work_dir) if (folder / f"{folder.name}.log").exists()]
    stages = [stage for stage in work_dir.glob(f"{STAGES}/*") if log_folders(stage)]
    return [path for path in named + logs + stages if path.exists()]


def _move_results(source: Path, target: Path) -> None:
    for path in _results(source):
        (place := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)


@contextmanager
def replacing_results(work_dir: Path, *, resumable: bool) -> Iterator[None]:
    """Set the folder's results aside. They return if the block fails with nothing to resume."""
    barrier()
    if not is_main_process():
        barrier()
        yield
        return
    aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=work_dir))
    _move_results(work_dir, aside / "old")
    barrier()
    try:
        yield
    except BaseException:
        if not (resumable and has_results(work_dir)):
            _move_results(work_dir, aside / "failed")
            _move_results(aside / "old", work_dir)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)


def drop_weights(work_dir: Path) -> None:
    """Remove the models of a finished trial, of which only the score is needed again."""
    barrier()
    if is_main_process():
        for path in work_dir.rglob(FINAL):
            path.unlink()


def save(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Write a checkpoint that every rank holds in memory."""
    barrier()  # no rank is still reading what this replaces
    if is_main_process():
        write_weights(path, checkpoint.content)
    barrier()
    return Checkpoint(path, checkpoint.content)
