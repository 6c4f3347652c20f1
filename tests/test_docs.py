import pytest

from ensemble_plugins.engine.config import load_config

OPTIONAL = {"timm", "pytorch_metric_learning", "faiss", "mmengine", "mmcv", "mmdet", "optuna"}


@pytest.mark.parametrize(
    ("page", "trained", "extra"),
    [
        ("timm.md", "model", {"timm"}),
        ("retrieval.md", "trunk", {"pytorch_metric_learning", "faiss"}),
    ],
)
def test_the_first_snippet_trains_with_its_host_alone(python, snippets, page, trained, extra):
    code = f"{snippets(page)[0]}print(next({trained}.parameters()).grad.any().item())"
    assert python(code, without=OPTIONAL - extra).stdout.endswith("True\n")


def test_the_snippet_with_several_depths_trains_its_backbone(snippets):
    names = {}
    exec("".join(snippets("retrieval.md")[:2]), names)
    assert next(names["trunk"].backbone.parameters()).grad.any()


def test_the_merging_snippet_trains_its_student_with_timm_alone(python, snippets):
    code = f"{snippets('merging.md')[0]}print(student.fc.weight.grad.any().item())"
    assert python(code, without=OPTIONAL - {"timm"}).stdout.endswith("True\n")


def test_the_mmdet_snippet_builds_a_grid_head(snippets, tmp_path):
    (tmp_path / "config.py").write_text(snippets("mmdet.md")[0])
    config = load_config(str(tmp_path / "config.py"))
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    assert MODELS.build(config.model).bbox_head.grid.weight_of_blocks == 0.25
