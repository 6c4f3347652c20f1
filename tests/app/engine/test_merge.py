"""The ``merge`` command."""

import json
from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint

LAYER = "network.fc.weight"
MEMBERS = [f"run/stages/member{number}/final.pth" for number in range(2)]


@pytest.fixture
def members(cli, plain):
    options = "merge.members=2", "train_dataloader.dataset.split=train"
    cli("train", *plain, "--work-dir", "run", "--cfg-options", *options)
    return [Checkpoint.read(path).state_dict for path in MEMBERS]


def as_timm(members, **args):
    args = Namespace(model="test_resnet", num_classes=3, img_size=32, lr=0.01, opt="sgd", **args)
    for number, state in enumerate(members):
        state = {key.removeprefix("network."): value for key, value in state.items()}
        torch.save({"arch": "test_resnet", "args": args, "state_dict": state}, f"{number}.pth.tar")
        torch.save(state, f"{number}.pth")


def test_without_data_the_weights_are_averaged(cli, members):
    as_timm(members, mean=[0.1, 0.2, 0.3])
    sources = MEMBERS, ["0.pth.tar", "1.pth.tar"], ["0.pth", "1.pth", "--config", "plain.py"]
    for number, source in enumerate(sources):
        cli("merge", *source, "--work-dir", f"merged{number}")
        cli("export", f"merged{number}/final.pth", f"export{number}")
        stock = timm.create_model(f"local-dir:export{number}", pretrained=True)
        torch.testing.assert_close(stock.fc.weight, (members[0][LAYER] + members[1][LAYER]) / 2)
        assert stock.pretrained_cfg["mean"][0] == (0.1 if number == 1 else 0.5)
    assert "pass --model" in cli.error("merge", "0.pth", "1.pth", "--work-dir", "bare")


def test_with_data_each_model_is_reported_and_the_best_is_kept(cli, plain, members):
    options = {"data": "data", "work_dir": "merged", "cfg_options": ["metric=nll"]}
    metrics = ensemble_plugins.merge(MEMBERS, **options)
    scores = {name: value["nll"] for name, value in metrics["merge"]["validation"].items()}
    assert scores.keys() == {"member 0", "member 1", "true ensemble", "average"}
    on_validation = "--cfg-options", "test_dataloader.dataset.split=val"
    for name, path in ("member 1", MEMBERS[1]), (metrics["merge"]["result"], "merged/final.pth"):
        tested = cli.json("test", *plain, path, "--overwrite", *on_validation)
        assert tested["nll"] == pytest.approx(scores[name], abs=1e-5)
    assert metrics["nll"] == min(value for name, value in scores.items() if "true" not in name)
    assert json.loads(Path("merged/metrics.json").read_text()) == metrics


def test_timms_checkpoints_get_their_names_in_timms_order(cli, members):
    as_timm(members)
    names = ["Veg/b2", "Veg/B10", "Fruit/c"]  # by the leaf, whatever its case, and 2 before 10
    for number, name in enumerate(names):
        Path(f"data/{name}").parent.mkdir(exist_ok=True)
        Path(f"data/class{number}").rename(f"data/{name}")
    arguments = (
        "0.pth.tar",
        "1.pth.tar",
        "--data",
        "data",
        "--classes",
        "leaf",
        "--work-dir",
        "merged",
    )
    options = "train_cfg.max_epochs=1", "train_dataloader.num_workers=0"
    metrics = cli.json("merge", *arguments, "--method", "distil", "--cfg-options", *options)
    assert Checkpoint.read("merged/stages/student/final.pth").classes == names
    assert Checkpoint.read("merged/final.pth").classes == names
    assert metrics["merge"]["result"] == "distilled"
    assert "accuracy" not in metrics  # they may have trained on every image


def test_what_cannot_be_averaged_is_named_and_can_be_distilled(cli, plain, members):
    sizes = [f"{stage}_dataloader.dataset.size=48" for stage in ("train", "test")]
    train = "train", *plain, "--cfg-options", "train_dataloader.dataset.split=train"
    cli(*train, "model.name=test_vit", *sizes, "--work-dir", "vit")
    cli(*train, "--work-dir", "other", "--seed", 1)
    merge = "merge", "--work-dir", "merged", MEMBERS[0]
    assert "different architectures" in cli.error(*merge, "vit/final.pth")
    assert "unrelated starts" in cli.error(*merge, "other/final.pth")
    record = cli.json(*merge, "vit/final.pth", "other/final.pth", "--data", "data")["merge"]
    assert [*record["validation"]][-2:] == ["true ensemble", "distilled"]
    assert record["result"] in ("member 0", "member 2", "distilled")  # which are ResNets
    renamed = "--data", "data", "--overwrite", "--cfg-options", "model.name=test_vit"
    assert "put a checkpoint of the one that you want first" in cli.error(
        *merge, MEMBERS[1], *renamed
    )

    content = torch.load(MEMBERS[1])
    content["meta"]["cfg"] = content["meta"]["cfg"].replace("'size': 32", "'size': 40")
    torch.save(content, "larger.pth")
    assert "size is 32 and 40" in cli.error(*merge, "larger.pth", "--overwrite")

    content = torch.load(MEMBERS[1])
    for classes, cause in (
        (["class1", "class0", "class2"], "another order"),
        ("abc", "other classes"),
    ):
        content["meta"]["dataset_meta"]["classes"] = list(classes)
        torch.save(content, "changed.pth")
        assert cause in cli.error(*merge, "changed.pth", "--overwrite")


def test_merging_loses_no_model_and_runs_no_code(cli, members):
    assert "would lose" in cli.error("merge", *MEMBERS, "--work-dir", "run", "--overwrite")
    assert "from 2 to" in cli.error("merge", MEMBERS[0], "--work-dir", "merged")
    assert "from 2 to 64" in cli.error("merge", *["missing.pth"] * 65, "--work-dir", "merged")
    content = torch.load(MEMBERS[0])
    content["meta"]["cfg"] = content["meta"]["cfg"].replace("EnsembleAccuracy", "os.mkdir")
    torch.save(content, "changed.pth")
    arguments = "changed.pth", MEMBERS[1], "--data", "data", "--work-dir", "merged"
    assert "never imported" in cli.error("merge", *arguments)


def test_a_val_folder_chooses_and_a_temperature_is_folded_once(cli, plain):
    for path in list(Path("data").rglob("*.png")):
        place = Path("split", "val" if int(path.stem) < 5 else "train", path.parent.name)
        place.mkdir(parents=True, exist_ok=True)
        path.rename(place / path.name)
    options = "--cfg-options", "calibrate=0.5", "validate=True"
    cli("train", "plain.py", "--data", "split", "--work-dir", "run", *options)
    twice = "merge", "run/final.pth", "run/final.pth", "--data", "split", "--work-dir", "merged"
    status, out, err = cli._run([*twice, "--method", "distil"])
    assert status == 0, err
    assert "train: 30 images of 3 classes\nvalidation: 15 images" in err
    assert "validation" in json.loads(out)["calibration"]
