"""The config keys ``merge``, ``ema`` and ``calibrate``."""

import json
from pathlib import Path

import pytest
import timm
import torch
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.merge_plan import MergePlan
from ensemble_plugins.app.engine.runner.hooks.ema import RecentAverage
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook

LAYER = "network.fc.weight"


def weights(folder):
    return Checkpoint.read(f"{folder}/final.pth").state_dict


@pytest.fixture
def train(cli, plain):
    def run(folder, *options, flags=(), call=cli.json):
        arguments = "train", *plain, "--work-dir", folder, *flags
        return call(*arguments, "--cfg-options", "checkpoint_seconds=0", *options)

    return run


def test_members_share_a_start_differ_and_are_averaged(cli, plain, train):
    metrics = train("run", "merge.members=2", "merge.bagging=True")
    start, first, second = (weights(f"run/stages/{n}") for n in ("start", "member0", "member1"))
    merged = weights("run")
    assert not torch.equal(first[LAYER], second[LAYER])
    assert (
        torch.cosine_similarity(
            *(w["network.conv1.0.weight"].flatten() for w in (start, second)), 0
        )
        > 0.9
    )
    torch.testing.assert_close(merged[LAYER], (first[LAYER] + second[LAYER]) / 2)
    key = "network.bn1.running_mean"
    assert not torch.allclose(merged[key], (first[key] + second[key]) / 2)
    stages = [Checkpoint.read(path).meta for path in Path("run/stages").glob("*/final.pth")]
    assert metrics["train_seconds"] > sum(meta["train_seconds"] for meta in stages) - 0.01
    assert cli.json("test", *plain, "run/final.pth")["nll"] == pytest.approx(metrics["nll"])


def test_a_killed_merge_trains_no_finished_member_again(cli, train, monkeypatch):
    def stop(hook, runner, **_):
        if runner.work_dir.endswith("round1-member1") and runner.epoch == 1:
            raise KeyboardInterrupt

    options = "merge.members=2", "merge.rounds=2", "merge.start=0.5", "merge.method=distil"
    options += "ema=True", "calibrate=True"
    train("whole", *options)
    with monkeypatch.context() as patch:
        patch.setattr(ResumableHook, "before_train_iter", stop)
        assert "interrupted" in train("cut", *options, call=cli.error)
    done = {path: path.stat().st_mtime_ns for path in Path("cut/stages").glob("*/final.pth")}
    assert len(done) == 4
    assert "--resume" in train("cut", *options, call=cli.error)
    assert train("cut", *options, flags=["--resume"])["merge"]["result"] == "distilled"
    assert {path: path.stat().st_mtime_ns for path in done} == done
    torch.testing.assert_close(weights("cut"), weights("whole"), atol=0, rtol=0)


def test_a_greedy_merge_keeps_out_a_member_that_harms(train):
    with Path("plain.py").open("a") as file:
        file.write(
            "merge = dict(variations=[{}, dict(optim_wrapper=dict(optimizer=dict(maximize=True)))])"
        )
    record = train("run", "merge.members=2", "merge.method=greedy", "metric=nll", "ema=True")[
        "merge"
    ]
    scores = {name: value["nll"] for name, value in record["validation"].items()}
    assert record["result"] == "member 0"
    assert scores["member 0"] < scores["average"]
    settings = json.loads(Path("run/settings.json").read_text())
    assert settings["train_dataloader"]["dataset"]["split"] == "train"


def test_a_treenets_branches_merge_into_a_stock_model(cli, plain, train):
    options = "model.ensemble.members=2", "model.ensemble.branch_after=layer2", "merge.members=1"
    metrics = train("run", *options, "merge.start=0.5")
    tree = weights("run/stages/member0")
    mean = (tree[LAYER] + tree["network.ensemble.branches.0.fc.weight"]) / 2
    torch.testing.assert_close(weights("run")[LAYER], mean)
    tested = cli.json("test", *plain, "run/final.pth", "--cfg-options", *options)
    assert tested["nll"] == pytest.approx(metrics["nll"])
    cli("export", "run/final.pth", "export")
    torch.testing.assert_close(
        timm.create_model("local-dir:export", pretrained=True).fc.weight, mean
    )


@pytest.mark.parametrize(
    ("job", "option"),
    [
        ("retrieval", "merge.method=distil train_dataloader.sampler.images=100"),
        ("detection", "ema=True test_cfg.shares=[]"),
    ],
)
def test_the_other_jobs_merge_and_have_a_ceiling(cli, small_demos, job, option):
    options = "train_cfg.max_epochs=1", "merge.members=2", *option.split()
    options += ("train_dataloader.dataset.split=train",)  # so that `merge` may choose
    cli(
        "compare",
        f"{job}/{'bier' if job == 'retrieval' else 'grid'}_demo",
        "--seeds",
        1,
        "--work-dir",
        "run",
        "--cfg-options",
        *options,
    )
    comparison = json.loads(Path("run/comparison.json").read_text())
    assert comparison["ceiling"]["flops"] == 2 * comparison["ensemble"]["flops"]
    assert not Path("run/baseline/seed0/stages").exists()
    members = [f"run/ensemble/seed0/stages/member{number}/final.pth" for number in range(2)]
    record = cli.json("merge", *members, "--data", "run/data", "--work-dir", "merged")["merge"]
    scores = {name: value[comparison["metric"]] for name, value in record["validation"].items()}
    assert scores[record["result"]] >= max(scores["member 0"], scores["member 1"])
    cli("export", "merged/final.pth", "export")

    content, prefix = torch.load(members[1]), ("embedder.", "neck.", "bbox_head.")
    for key, value in content["state_dict"].items():
        if key.startswith(prefix) and value.ndim > 1:
            value.normal_()
    torch.save(content, "new_head.pth")
    assert "unrelated starts" in cli.error("merge", members[0], "new_head.pth", "--work-dir", "a")


def test_two_ranks_merge(cli, plain, torchrun):
    options = "merge.members=2", "merge.method=greedy", "merge.distil.length=0.5", "ema=True"
    options = "--cfg-options", *options, "calibrate=True"
    done = torchrun("-m", "ensemble_plugins", "train", *plain, "--work-dir", "run", *options)
    alone = cli.json("test", *plain, "run/final.pth")
    assert json.loads(done.stdout)["nll"] == pytest.approx(alone["nll"], abs=1e-5)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("merge.member=2", "unknown key of merge"),
        ("merge.members=0", "merge.members must"),
        ("merge.distil.temprature=2", "temprature"),
        ("ema.span=2", "at most 1"),
        ("calibrate=-1", "above 0"),
    ],
)
def test_a_bad_setting_stops_before_any_training(cli, train, option, message):
    assert message in train("run", option, call=cli.error)
    assert not list(Path().rglob("*.pth"))


def test_a_shorter_run_gets_a_schedule_to_fit():
    schedule = [{"type": "MultiStepLR", "milestones": [50, 90], "end": 100}]
    schedule += [{"type": "LinearLR", "by_epoch": False, "end": 500}]
    config = Config({"train_cfg": {"max_epochs": 100}, "param_scheduler": schedule})
    member = MergePlan(length=0.1).member_config(config, 0, 0)
    assert member.train_cfg.max_epochs == 10
    assert member.param_scheduler == [{**schedule[0], "milestones": [5, 9], "end": 10}, schedule[1]]


@pytest.mark.parametrize(("span", "decay", "expected"), [(1, 1, 2), (1, 1e-9, 4), (0.5, 1, 8 / 3)])
def test_the_average_over_time_weighs_the_steps_as_documented(span, decay, expected):
    layer = torch.nn.Linear(1, 1)
    mean = RecentAverage(layer, span, decay, interval=1)
    for step in range(5):
        layer.bias.data.fill_(step)
        mean.update_parameters(layer)
    assert mean.module.bias.item() == pytest.approx(expected)


def test_ema_leaves_one_set_of_weights_which_is_not_the_last_steps(train):
    train("last")
    train("mean", "ema.span=1", "ema.interval=1")
    assert not torch.allclose(weights("mean")[LAYER], weights("last")[LAYER])
    assert "ema_state_dict" not in Checkpoint.read("mean/final.pth").content


@pytest.mark.parametrize("branches", [(), ("model.ensemble.branch_after=layer3",)])
def test_the_temperature_is_folded_in_and_changes_no_answer(train, branches):
    raw = train("raw", "train_dataloader.dataset.split=train", *branches)
    metrics = train("run", "calibrate=True", *branches)
    temperature = metrics["calibration"]["temperature"]
    assert temperature != pytest.approx(1, abs=0.05)
    torch.testing.assert_close(weights("run")[LAYER], weights("raw")[LAYER] / temperature)
    assert metrics["per_class"] == raw["per_class"]
    assert metrics["accuracy"] == raw["accuracy"]


def test_all_data_takes_a_given_temperature_and_reports_no_score(train):
    assert "calibration" not in train("raw", flags=["--all-data"])
    assert "accuracy" not in train("run", "calibrate=0.5", flags=["--all-data"])
    torch.testing.assert_close(weights("run")[LAYER], 2 * weights("raw")[LAYER])
