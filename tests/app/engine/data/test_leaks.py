"""What trained is never scored. A spy notes the images that each loop is really given."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from mmengine import Config
from PIL import Image, ImageOps

import ensemble_plugins
from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.data.contents import Contents
from ensemble_plugins.app.engine.data.leaks import AlreadySeenError, remove_leaks, source_files
from ensemble_plugins.app.engine.data.splits import Part, Splits
from ensemble_plugins.app.engine.data.trained_on import recorded
from ensemble_plugins.app.jobs.classification.model import TimmClassifier
from ensemble_plugins.app.jobs.retrieval.dataset import RetrievalImages

ONE_EPOCH = "--cfg-options", "train_cfg.max_epochs=1", "train_dataloader.batch_size=64"


@pytest.fixture
def given(monkeypatch):
    """Return a function that takes the paths which trained, measured batch norm or were scored."""
    paths, forward = defaultdict(set), TimmClassifier.forward

    def spy(model, inputs, data_samples, mode="predict"):
        measures = any(module.training for module in model.modules())
        use = "trained" if mode == "loss" else "measured" if measures else "scored"
        paths[use] |= {Path(path).relative_to(Path.cwd()) for path in data_samples["path"]}
        return forward(model, inputs, data_samples, mode)

    monkeypatch.setattr(TimmClassifier, "forward", spy)
    return lambda use: paths.pop(use, set())


def images_in(folder):
    return set(Path(folder).rglob("*.*"))


def test_copies_of_given_test_images_leave_the_training(cli, plain, given):
    Path("split").mkdir()
    Path("data").rename("split/train")
    copied = {Path(f"split/train/class{n}/{number}.png") for n in range(3) for number in (0, 1)}
    for path in copied:
        (target := Path("split/test", *path.parts[2:])).parent.mkdir(parents=True, exist_ok=True)
        if path.stem == "0":
            shutil.copy(path, target)
        else:
            Image.open(path).save(target.with_suffix(".jpg"), quality=90)
    options = "plain.py", "--data", "split", "--work-dir"
    metrics = cli.json("train", *options, "run", *ONE_EPOCH)
    assert given("trained") == images_in("split/train") - copied
    assert given("scored") == images_in("split/test")
    assert cli.json("test", *options, "again", "run/final.pth")["nll"] == pytest.approx(
        metrics["nll"]
    )

    shutil.copytree("split/train", "split/test", dirs_exist_ok=True)
    assert "every training image" in cli.error("train", *options, "other")


def test_a_checkpoint_is_never_tested_on_what_it_trained_on(cli, plain, given, write_classes):
    cli("train", *plain, "--work-dir", "run", *ONE_EPOCH)
    trained, tested = given("trained"), given("scored")
    for path in write_classes(Path("new"), classes=5, images=1).glob("class[0-2]/0.png"):
        Image.open(path).crop((8, 8, 32, 32)).save(Path("data", path.parent.name, "new.png"))
    cli("test", *plain, "run/final.pth")
    assert {path for path in given("scored") if path.stem != "new"} == tested

    for path in images_in("data"):  # other bytes, so other splits
        Image.open(path).save(path, compress_level=0)
    everything = "--cfg-options", "test_dataloader.dataset.split=all"
    cli("test", *plain, "run/final.pth", "--overwrite", *everything)
    assert given("scored") == images_in("data") - trained

    cli("train", *plain, "--work-dir", "next", *ONE_EPOCH, "load_from=run/final.pth")
    trained |= given("trained")
    assert given("scored").isdisjoint(trained)
    cli("test", *plain, "next/final.pth", "--overwrite", *everything)
    assert given("scored") == images_in("data") - trained


def turned(path, angle):
    return Image.open(path).transpose(Image.Transpose[f"ROTATE_{angle}"])


def test_the_turns_of_a_picture_stay_on_one_side(cli, plain, given):
    for path in images_in("data"):
        turned(path, 90).save(path.with_stem(f"{path.stem}_turned"))
        ImageOps.mirror(Image.open(path)).save(path.with_stem(f"{path.stem}_mirrored"))
    cli("train", *plain, "--work-dir", "run", *ONE_EPOCH, "train_dataloader.drop_last=False")
    trained, tested = (
        {(p.parent, p.stem.split("_")[0]) for p in given(use)} for use in ("trained", "scored")
    )
    assert (len(trained | tested), trained & tested) == (45, set())


def test_a_turned_picture_is_scored_only_if_its_class_is_another(cli, plain, given):
    for part, name, angle, numbers in [
        ("train", "six", 90, range(8)),
        ("train", "nine", 270, range(8, 15)),
        ("test", "nine", 270, [0, 1]),
        ("test", "six", 180, [2]),
    ]:
        (folder := Path("split", part, name)).mkdir(parents=True)
        for number in numbers:
            turned(f"data/class0/{number}.png", angle).save(folder / f"{number}.png")
    options = "plain.py", "--data", "split", "--work-dir"
    cli("train", *options, "run", *ONE_EPOCH)
    assert given("trained") == images_in("split/train") - {Path("split/train/six/2.png")}
    tested = given("scored")
    turned("data/class0/3.png", 180).save("split/test/six/3.png")
    cli("test", *options, "again", "run/final.pth")
    assert given("scored") == tested == images_in("split/test") - {Path("split/test/six/3.png")}


@pytest.mark.parametrize("job", ["classification", "retrieval", "detection"])
def test_an_export_and_a_download_know_what_they_trained_on(cli, demo_run, monkeypatch, job):
    run = demo_run(job)
    weights = "model.pth" if job == "detection" else "model.safetensors"
    cli("export", run / "final.pth", "exported")
    shutil.copy(run / "final.pth", "exported")
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    monkeypatch.setattr(
        "torch.hub.download_url_to_file",
        lambda address, path, progress: shutil.copy(Path("exported", Path(address).name), path),
    )
    config = Config(Checkpoint.read(run / "final.pth").config)
    trained = Part(config.train_dataloader, None)
    addresses = [f"https://example.invalid/{name}" for name in ("final.pth", weights)]
    for source in ("exported", f"exported/{weights}", *addresses, "./exported/final.pth"):
        config.load_from = source
        if source.startswith("./"):
            config.load_from, source = None, source.removeprefix("./")
            config.model.init_cfg = {"type": "Pretrained", "checkpoint": source}
        with pytest.raises(AlreadySeenError, match=f"{source}.* trained on"):
            remove_leaks(job_named(job), config, Splits(config.test_dataloader, None, trained))


def test_an_export_of_all_the_data_scores_nothing_and_may_forget_it(cli, plain):
    cli("train", *plain, "--work-dir", "run", "--all-data", *ONE_EPOCH)
    cli("export", "run/final.pth", "exported")
    options = "--work-dir", "next", *ONE_EPOCH, "load_from=exported"
    assert "trained on" in cli.error("train", *plain, *options)
    for key in "checkpoint_path", "pretrained_cfg_overlay.file":
        start = f"model.model_kwargs.{key}=exported/model.safetensors"
        assert "trained on" in cli.error("train", *plain, *options[:-1], start)
    detector = Config({"model": {"backbone": {"model_name": "local-dir:exported"}}})
    assert source_files(detector) == [str(Path("exported/model.safetensors"))]
    cli("export", "exported/model.safetensors", "again", "--model", "test_resnet")
    assert len(recorded(Checkpoint.read("again/model.safetensors"))) == 45
    cli("export", "run/final.pth", "public", "--no-signatures")
    assert recorded(Checkpoint.read("public/model.safetensors")) is None


def test_a_checkpoint_with_no_record_is_tested_as_its_release_cut_the_data(cli, plain, given):
    by_order = "train_dataloader.dataset.stable_splits=False"
    cli("train", *plain, "--work-dir", "run", *ONE_EPOCH, by_order)
    trained, tested, content = given("trained"), given("scored"), torch.load("run/final.pth")
    del content["meta"]["trained_on"]
    content["meta"]["cfg"] = content["meta"]["cfg"].replace("'stable_splits': False", "'cache': 1")
    torch.save(content, "earlier.pth")
    cli("test", *plain, "earlier.pth")
    assert given("scored") == tested
    everything = "--cfg-options", "test_dataloader.dataset.split=all"
    cli("test", *plain, "earlier.pth", "--overwrite", *everything)
    assert given("scored") == images_in("data") - trained


def test_a_test_folder_of_its_own_measures_and_fits_nothing(cli, plain, given):
    for path in Path("data").glob("*/1?.png"):
        Path("held", path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(Path("held", *path.parts[1:]))
    roots = [
        f"{loader}_dataloader.dataset.{option}"
        for loader, root in (("train", "data"), ("test", "held"))
        for option in (f"data_root={Path(root).resolve()}", "split=all")
    ]
    cli("train", "plain.py", "--work-dir", "run", *ONE_EPOCH, *roots, "ema=True", "calibrate=True")
    trained, scored = given("trained"), given("scored")
    assert given("measured") == trained
    assert scored - images_in("held") == images_in("data") - trained != set()


def test_a_tables_groups_and_splits_reach_the_run(cli, plain, given):
    paths = sorted(images_in("data"))
    rows = [
        f"{p.parent.name}/{p.stem},{p.parent.name},{p.parent.name}{int(p.stem) // 3}" for p in paths
    ]
    Path("table.csv").write_text("\n".join(["photo,kind,group", *rows]))
    options = "--data", "table.csv", "--work-dir", "run"
    flags = "--columns", "path=photo,label=kind", "--images", "data"
    metrics = cli.json("train", "plain.py", *options, *flags, *ONE_EPOCH)
    trained, tested = (
        {(p.parent, int(p.stem) // 3) for p in given(u)} for u in ("trained", "scored")
    )
    assert (len(trained | tested), trained & tested) == (15, set())
    again = cli.json("test", "plain.py", "run/final.pth", "--data", "table.csv")
    assert again["nll"] == pytest.approx(metrics["nll"])


def test_a_query_cannot_find_its_own_copy(tmp_path, write_classes):
    for path in list(write_classes(tmp_path, classes=4, images=3).rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
        turned(path, 180).save(path.with_stem(f"{path.stem} (2)"))
    assert len(RetrievalImages(str(tmp_path), "test", size=32)) == 2 * 3


@pytest.mark.parametrize("merges", [(), ("merge.members=2", "merge.length=0.5")])
def test_all_data_is_calibrated_on_images_that_train_only_at_the_end(cli, plain, given, merges):
    options = "--all-data", *ONE_EPOCH, "calibrate=True", *merges
    metrics = cli.json("train", *plain, "--work-dir", "run", *options)
    assert given("trained") == images_in("data")
    assert "accuracy" not in metrics
    held, last = given("scored"), Checkpoint.read("run/stages/all_data/final.pth")
    loader = json.loads(Path("run/settings.json").read_text())["train_dataloader"]
    early = {path.relative_to(Path.cwd()) for path in Contents(loader).paths}
    assert held == images_in("data") - early != set()
    key, temperature = "network.fc.weight", metrics["calibration"]["temperature"]
    final = Checkpoint.read("run/final.pth").state_dict[key]
    torch.testing.assert_close(final, last.state_dict[key] / temperature)
    for split in ("val", "test"):
        options = "--cfg-options", f"test_dataloader.dataset.split={split}"
        assert "trained on" in cli.error("test", *plain, "run/final.pth", *options)


def test_a_merge_scores_nothing_that_a_member_trained_on(cli, plain, given):
    cli("train", *plain, "--work-dir", "run", *ONE_EPOCH, "merge.members=2")
    members = [f"run/stages/member{number}/final.pth" for number in range(2)]
    tested = given("scored")
    metrics = ensemble_plugins.merge(members, data="data", work_dir="merged")
    assert given("scored") == tested
    assert (metrics["merge"]["result"], "validation" in metrics["merge"]) == ("average", False)

    ensemble_plugins.merge(members, work_dir="blind")
    everything = "--cfg-options", "test_dataloader.dataset.split=all"
    cli("test", *plain, "blind/final.pth", *everything)
    assert given("scored") == tested


def test_every_arm_is_tested_on_what_no_arms_start_has_seen(cli, plain, given):
    by_order = "train_dataloader.dataset.stable_splits=False"
    cli("train", *plain, "--work-dir", "start", *ONE_EPOCH, by_order)
    seen, _ = given("trained"), given("scored")
    with Path("plain.py").open("a") as file:
        file.write("load_from = 'start/final.pth'\nbaseline = dict(load_from=None)")
    cli("compare", *plain, "--seeds", 1, "--work-dir", "run", *ONE_EPOCH)
    assert (scored := given("scored"))
    assert scored.isdisjoint(seen)
