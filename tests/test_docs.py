import re
from pathlib import Path

import pytest

from ensemble_plugins.engine.config import load_config

DOCS = Path(__file__).parents[1] / "docs"


def snippet(page):
    return re.search(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)[1]


@pytest.mark.parametrize(("page", "trained"), [("timm.md", "model"), ("retrieval.md", "trunk")])
def test_the_snippet_trains_its_model(page, trained):
    names = {}
    exec(snippet(page), names)
    assert next(names[trained].parameters()).grad.any()


def test_the_mmdet_snippet_builds_a_grid_head(tmp_path):
    (tmp_path / "config.py").write_text(snippet("mmdet.md"))
    config = load_config(str(tmp_path / "config.py"))
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    assert MODELS.build(config.model).bbox_head.grid.weight_of_blocks == 0.25
