"""Runs that diverge, disks that fill, loader workers, and several ranks."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.runner import devices as machine
from ensemble_plugins.app.engine.runner.hooks.divergence import DivergedError
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook


@pytest.mark.parametrize("batch", [3, 32])
def test_a_short_run_that_diverges_fails_and_leaves_no_score(tiny, batch):
    options = {"optim_wrapper.optimizer.lr": 1e20, "train_dataloader.batch_size": batch}
    with pytest.raises(DivergedError, match=r"lower optim_wrapper\.optimizer\.lr"):
        tiny(options=options)
    assert not Path("run/metrics.json").exists()


@pytest.mark.parametrize(("value", "message"), [("nan", "weights"), ("3e38", "numbers")])
def test_weights_that_give_no_number_are_never_used(cli, demo_run, value, message):
    run = demo_run("classification")
    content = torch.load(run / "final.pth", weights_only=True)
    content["state_dict"]["network.conv1.0.weight"].fill_(float(value))
    torch.save(content, "bad.pth")
    assert f"{message} that are not finite" in cli.error("predict", "bad.pth", run / "data/test/0")
    assert "diverge" in cli.error("export", "bad.pth", "export")
    assert "diverge" in cli.error(
        "test", "classification/split_head_demo", "bad.pth", "--data", run / "data"
    )


ONE_RANK_DIVERGES = """
import os, pathlib, ensemble_plugins
from mmengine.hooks import RuntimeInfoHook
from ensemble_plugins.app.engine.runner.hooks.divergence import DivergedError

def spoil(hook, runner, outputs, log=RuntimeInfoHook.after_train_iter, **rest):
    log(hook, runner, outputs={"loss": float("nan")} if runner.rank else outputs, **rest)

RuntimeInfoHook.after_train_iter = spoil
options = {"train_dataloader.batch_size": 2, "train_cfg.max_epochs": 4, "amp": False}
options["env_cfg.dist_cfg.timeout"] = 60
try:
    ensemble_plugins.train(
        "classification/split_head_demo", data="data", cfg_options=options, device="cpu"
    )
except DivergedError as error:
    pathlib.Path(f"rank{os.environ['RANK']}").write_text(str(error))
"""


def test_when_one_rank_diverges_all_stop_at_the_same_step(tiny, torchrun):
    Path("script.py").write_text(ONE_RANK_DIVERGES)
    torchrun("script.py")
    assert Path("rank0").read_text() == Path("rank1").read_text()
    assert "diverged by step 2" in Path("rank0").read_text()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_draw_anew_each_epoch_and_the_same_after_a_resume(tiny, monkeypatch):
    batches, stop_in = [], []

    def note(hook, runner, data_batch, **_):
        if runner.epoch in stop_in:
            raise KeyboardInterrupt
        batches.append(data_batch["inputs"].clone())

    monkeypatch.setattr(ResumableHook, "before_train_iter", note)
    loader = {"num_workers": 1, "persistent_workers": True, "sampler.shuffle": False}
    loader |= {"batch_size": 32, "dataset.augment": "crop", "dataset.cache": False}
    options = {f"train_dataloader.{key}": value for key, value in loader.items()}
    options |= {"train_cfg.max_epochs": 2, "checkpoint_seconds": 0}
    tiny("whole", options=options)
    assert not torch.equal(*batches)
    stop_in.append(1)
    with pytest.raises(KeyboardInterrupt):
        tiny("cut", options=options)
    stop_in.clear()
    tiny("cut", options=options, resume=True)
    whole, cut = (Checkpoint.read(f"{run}/final.pth").state_dict for run in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


@pytest.mark.parametrize("job", ["classification", "retrieval", "detection"])
def test_an_export_names_its_folder_on_a_full_disk(cli, demo_run, room_for, job):
    model = demo_run(job) / "final.pth"
    with room_for(20_000):
        message = cli.error("export", model, "export")
    assert f"cannot write {Path('export').resolve()} " in message
    assert not list(Path().iterdir())


def test_a_training_names_its_file_on_a_full_disk(cli, tiny, room_for):
    arguments = "--data", "data", "--work-dir", "run", "--cfg-options", "train_cfg.max_epochs=1"
    with room_for(200_000):
        message = cli.error("train", "classification/split_head_demo", *arguments)
    assert f"cannot write {Path('run/final.pth').resolve()} " in message


def test_a_rank_touches_its_own_gpu_alone_and_takes_dist_cfg(monkeypatch):
    touched, groups, zeros = [], [], torch.zeros
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")
    monkeypatch.setattr(torch, "zeros", lambda size, device: touched.append(device) or zeros(size))
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda **k: groups.append(k))
    machine.join_ranks(machine.choose_device("cuda"), {"backend": "nccl", "timeout": 3600})
    machine.join_ranks("cpu", {"backend": "nccl"})
    assert touched == [torch.device("cuda:3"), 3]
    assert groups == [{"backend": "nccl", "timeout": timedelta(hours=1)}, {"backend": "gloo"}]
