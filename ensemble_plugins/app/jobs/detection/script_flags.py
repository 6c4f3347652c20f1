"""The flags of mmdet's own ``test.py``, as changes to a config."""

from pathlib import Path
from typing import Any

from mmengine import Config

from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.jobs.detection.export.stock import META_KEYS
from ensemble_plugins.io.atomic import require_unused

_FUSION = {  # with no cap, since each view has the detector's own
    "type": "DetTTAModel",
    "tta_cfg": {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": None},
}


def _with_tta(config: Config) -> dict[str, Any]:
    """Test each image as the config's ``tta_pipeline`` says, or else mirrored too."""
    for node in nested_dicts(config.test_dataloader):
        if steps := node.get("pipeline"):
            keys = *steps[-1].get("meta_keys", META_KEYS), "flip", "flip_direction"
            flips = [{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)]
            views = {
                "type": "TestTimeAug",
                "transforms": [flips, [{**steps[-1], "meta_keys": keys}]],
            }
            node["pipeline"] = config.get("tta_pipeline") or [*steps[:-1], views]
    return {"type": "PrepareTTAHook", "tta_cfg": config.get("tta_model") or _FUSION}


def set_test_flags(
    config: Config,
    out: Path | None,
    show: bool,
    show_dir: Path | None,
    wait_time: float,
    tta: bool,
) -> None:
    hooks = [_with_tta(config)] if tta else []
    if show or show_dir:
        if show_dir and show_dir.is_absolute():  # any other goes into the test's new log folder
            require_unused(show_dir)
        drawing = {"show": show, "wait_time": wait_time, "test_out_dir": show_dir and str(show_dir)}
        hooks.append({"type": "DetVisualizationHook", "draw": True, **drawing})
    config.custom_hooks = [*(config.get("custom_hooks") or ()), *hooks]
    if out:
        if out.suffix not in (".pkl", ".pickle"):
            raise ValueError(f"--out writes a pickle, so end its name with .pkl, got {out}")
        require_unused(out)
        metrics = config.test_evaluator
        dump = {"type": "DumpDetResults", "out_file_path": str(out)}
        config.test_evaluator = [*(metrics if isinstance(metrics, list) else [metrics]), dump]
