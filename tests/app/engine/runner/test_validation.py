import pytest
import torch

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data.splits import training_splits
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook
from ensemble_plugins.app.jobs.classification.metric import EnsembleAccuracy

EMA = [{"type": "EMAHook", "momentum": 0.3}]
# With no schedule, the first epochs of a long run are those of a short one.
STEADY = {"param_scheduler": None, "checkpoint_seconds": 0}


def final(run="run"):
    return Checkpoint.read(f"{run}/final.pth")


@pytest.mark.parametrize("hooks", [[], EMA])
def test_the_best_epochs_weights_are_kept_even_through_a_resume(tiny, monkeypatch, hooks):
    options = {**STEADY, "custom_hooks": hooks, "train_cfg.max_epochs": 2}
    tiny("short", options={**options, "train_dataloader.dataset.split": "train"})

    scores = iter([0.3, 0.9, 0.9, 0.9, 0.5, 0.0])
    monkeypatch.setattr(EnsembleAccuracy, "compute_metrics", lambda *_: {"accuracy": next(scores)})
    options |= {"train_cfg.max_epochs": 3, "validate": True}
    for stopped_in in ("before_val", "before_train_iter", "before_train_iter"):

        def stop(hook, runner, **_):
            if runner.epoch == 2:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(ResumableHook, stopped_in, stop)
            with pytest.raises(KeyboardInterrupt):
                tiny(options=options, resume=True)
    tiny(options=options, resume=True)
    record = {"metric": "accuracy", "scores": {1: 0.3, 2: 0.9, 3: 0.5}, "kept": 2}
    assert final().meta["validation"] == record
    torch.testing.assert_close(final().state_dict, final("short").state_dict, atol=0, rtol=0)


def test_the_best_weights_of_an_epoch_before_the_stop_survive(tiny, monkeypatch):
    def stop(hook, runner, **_):
        if runner.epoch == 2:
            raise KeyboardInterrupt

    tiny("short", options={**STEADY, "train_dataloader.dataset.split": "train"})
    scores = iter([0.1, 0.4, 0.4, 0.2, 0.0])
    monkeypatch.setattr(EnsembleAccuracy, "compute_metrics", lambda *_: {"nll": next(scores)})
    options = {**STEADY, "train_cfg.max_epochs": 3, "validate.metric": "nll"}
    with monkeypatch.context() as patch:
        patch.setattr(ResumableHook, "before_train_iter", stop)
        with pytest.raises(KeyboardInterrupt):
            tiny(options=options)
    tiny(options=options, resume=True)
    torch.testing.assert_close(final().state_dict, final("short").state_dict, atol=0, rtol=0)


@pytest.mark.parametrize("job", ["classification", "retrieval", "detection"])
def test_the_kept_weights_score_on_the_validation_split_as_recorded(
    tiny, tmp_path, write_classes, small_demos, job
):
    data = write_classes(tmp_path / "many", classes=20, images=4)
    data = small_demos(job) if job == "detection" else data
    options = {"validate": True, "train_cfg.max_epochs": 2, "test_dataloader.dataset.split": "val"}
    metrics = tiny(job=job, data=data, options=options)
    record = final().meta["validation"]
    assert list(record["scores"]) == [1, 2]
    assert metrics[record["metric"]] == pytest.approx(max(record["scores"].values()))
    assert final().config["train_dataloader"]["dataset"]["split"] == "train"


def test_weights_are_never_chosen_on_the_test_set(tmp_path):
    loader = 'dict(dataset=dict(ann_file="val.json"))'
    (tmp_path / "config.py").write_text(
        'job = "detection"\nvalidate = True\ntrain_dataloader = dict(dataset=dict())\n'
        f"val_dataloader = {loader}\ntest_dataloader = {loader}\ntest_evaluator = dict()\n"
    )
    with pytest.raises(ValueError, match="on the test set"):
        training_splits(load_config(str(tmp_path / "config.py")))
