"""The accuracy suite: python -m benchmarks.suite run STUDY --data NAME=DIR ..., or tables."""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from benchmarks.suite.budgets import run_alone
from benchmarks.suite.manifest import MANIFEST, RESULTS, read_manifest
from benchmarks.suite.picture import LATENCY, PICTURE, draw_gains, draw_latency
from benchmarks.suite.running import run_study
from benchmarks.suite.splits import LABELLED, MARKET, SPLITS, write_splits
from benchmarks.suite.tables import PAGES, with_tables
from ensemble_plugins.app.engine.runner.devices import choose_device
from ensemble_plugins.cli.allocator import keep_freed_memory
from ensemble_plugins.io.once import reading_once


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("tables", help="write the committed scores into the manual")
    add = commands.add_parser("run", help="make a study's missing runs").add_argument
    add("study", help="a name in the manifest")
    add("--data", nargs="+", required=True, metavar="NAME=DIR", help="the sets to run on")
    add("--arms", nargs="+", default=[], help="default: all")
    add("--seeds", type=int, metavar="N", help="make only the first N seeds")
    add("--widerface", metavar="DIR", help="WIDER FACE, for the studies of faces")
    add("--timm-script", type=Path, help="timm's train.py, for the arms that it trains")
    add("--manifest", type=Path, default=MANIFEST)
    add("--results", type=Path, default=RESULTS)
    add("--work-dir", type=Path, default=Path("work_dirs/suite"))
    add("--device")
    args = parser.parse_args()
    if args.command == "tables":
        for page in PAGES:
            page.write_text(with_tables(page.read_text("utf-8"), read_manifest()), "utf-8")
        draw_gains(read_manifest(), PICTURE)
        draw_latency(read_manifest()["latency"], LATENCY)
        return
    studies, device = read_manifest(args.manifest, args.results), choose_device(args.device)
    if args.study not in studies:
        parser.error(f"choose a study from {', '.join(studies)}")
    study, sets = studies[args.study], dict(item.partition("=")[::2] for item in args.data)
    if not set(sets) <= set(study.sets) or not set(args.arms) <= set(study.arms):
        parser.error(f"{study.name} has the sets {study.sets} and the arms {list(study.arms)}")
    if study.widerface:
        if not args.widerface:
            parser.error(f"{study.name} also tests on WIDER FACE: pass --widerface DIR")
        study.options.append(f"test_cfg.widerface={args.widerface}")
    with ExitStack() as stack:
        stack.enter_context(reading_once())
        if device == "cpu":
            keep_freed_memory()
            # A run is charged its processor time, which other work on the machine hardly changes.
            stack.enter_context(mock.patch("time.monotonic", time.process_time))
        for name, root in sets.items():
            data, copies = Path(root), args.work_dir / "data" / f"{name}{study.side}"
            if name in (*SPLITS, MARKET):
                write_splits(name, data, copies, study.side)
                data = copies / LABELLED
            if study.alone:
                run_alone(study, name, data, args.work_dir, device, args.arms, args.timm_script)
            else:
                run_study(study, name, data, args.work_dir, device, args.arms, args.seeds)


if __name__ == "__main__":
    main()
