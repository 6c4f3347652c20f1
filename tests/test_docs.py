import json
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import timm
import torch

import ensemble_plugins
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.cli.parser import build_parser
from ensemble_plugins.io.shipped import find_config

ROOT = Path(__file__).parents[1]
OPTIONAL = {"timm", "pytorch_metric_learning", "faiss", "mmengine", "mmcv", "mmdet", "optuna"}


def offline(code):
    """Put tiny untrained networks in the place of the pretrained ones, which must exist."""
    teacher = r'"((?:convnext|vit)_[\w.]+)"'
    assert all(timm.get_pretrained_cfg(name).has_weights for name in re.findall(teacher, code))
    code = re.sub(teacher, 'timm.create_model("test_convnext")', code)
    return code.replace("pretrained=True", "pretrained=False").replace("epochs = 24", "epochs = 2")


@pytest.mark.parametrize(
    ("page", "trained", "extra"),
    [
        ("timm.md", "model", {"timm"}),
        ("retrieval.md", "trunk", {"pytorch_metric_learning", "faiss"}),
    ],
)
def test_the_first_snippet_trains_with_its_host_alone(python, snippets, page, trained, extra):
    code = f"{offline(snippets(page)[0])}print(next({trained}.parameters()).grad.any().item())"
    assert python(code, without=OPTIONAL - extra).stdout.endswith("True\n")


def test_the_snippet_with_several_depths_trains_its_backbone(snippets):
    names = {}
    exec(offline("".join(snippets("retrieval.md")[:4])), names)
    assert next(names["trunk"].backbone.parameters()).grad.any()
    assert next(names["taught"].parameters()).grad.any()
    assert names["metric_loss"](names["embedder"](names["trunk"](names["images"])), names["labels"])


def test_the_state_dict_of_the_timm_snippet_exports_and_predicts(cli, snippets):
    exec(offline(snippets("timm.md")[0]), names := {})
    torch.save(names["plain"].state_dict(), "weights.pth")
    ensemble_plugins.export("weights.pth", "exported", model="resnet18")
    exported, images = timm.create_model("local-dir:exported", pretrained=True), names["images"]
    torch.testing.assert_close(exported.eval()(images), names["plain"].eval()(images))


def test_the_readmes_snippet_trains_as_it_stands(snippets):
    exec(offline(snippets("../README.md")[0]), names := {})
    assert names["model"].fc.weight.grad.any()
    assert (
        names["stock_model"].state_dict().keys()
        == timm.create_model("resnet18").state_dict().keys()
    )


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE))
    parts = "", ".classification", ".retrieval", ".detection", ".scoring"
    packages = [import_module(f"ensemble_plugins{part}") for part in parts]
    public = {f"{package.__name__}.{name}" for package in packages for name in package.__all__}
    assert listed == public - {"ensemble_plugins.__version__"}


def test_the_merging_snippet_trains_its_student_with_timm_alone(python, snippets):
    code = f"{snippets('merging.md')[0]}print(student.fc.weight.grad.any().item())"
    assert python(code, without=OPTIONAL - {"timm"}).stdout.endswith("True\n")


def test_the_mmdet_snippet_gives_an_inherited_detector_members(snippets, tmp_path):
    (tmp_path / "config.py").write_text(snippets("mmdet.md")[0])
    config = load_config(str(tmp_path / "config.py"))
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    weights = MODELS.build(config.model).members.weights
    assert [each.shape for each in weights] == [(80, 1024), (80, 2048)]


def test_the_mmdet_snippet_builds_a_grid_head(snippets, tmp_path):
    (tmp_path / "config.py").write_text(snippets("mmdet.md")[2])
    config = load_config(str(tmp_path / "config.py"))
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    assert MODELS.build(config.model).bbox_head.grid.weight_of_blocks == 0.25


def test_the_mmdet_snippet_teaches_an_inherited_detector(snippets, tmp_path):
    config = load_config(
        str(config_with(tmp_path, "detection/grid_demo", snippets("mmdet.md")[1:2]))
    )
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    assert type(MODELS.build({**config.model, "teachers": []}).student).__name__ == "RetinaNet"


def config_with(folder, base, snippets):
    path = folder / "config.py"
    path.write_text("\n".join([f"_base_ = {str(find_config(base))!r}", *snippets]))
    return path


def test_the_config_snippets_of_the_command_line_page(cli, snippets, tmp_path, write_classes):
    parts = [code for code in snippets("cli.md") if "import" not in code]
    config = config_with(tmp_path, "classification/split_head_demo", parts)
    options = "--seeds", 1, "--tune", 2, "--cfg-options", "train_cfg.max_epochs=1"
    cli(
        "compare", config, "--data", write_classes(tmp_path / "data"), "--work-dir", "run", *options
    )
    tuning = json.loads(Path("run/comparison.json").read_text())["tuning"]
    assert (
        0.03 <= tuning["ensemble"]["trials"][1]["settings"]["model.ensemble.diversity_weight"] <= 3
    )
    assert b"diversity" in next(Path("run/ensemble").rglob("events.out.tfevents.*")).read_bytes()


def test_the_backbone_occluder_and_template_snippets_train(cli, snippets, small_demos, tmp_path):
    config = find_config("detection/grid_demo")
    for number, code in enumerate(c for c in snippets("mmdet.md") if c.startswith("model =")):
        base, config = config, tmp_path / f"config{number}.py"
        config.write_text(f"_base_ = {str(base)!r}\n{code}")
    assert load_config(str(config)).model.parts.blocks == 3
    options = "model.backbone.pretrained=False", "train_cfg.max_epochs=1", "test_cfg.shares=[]"
    assert cli.json("train", config, "--cfg-options", *options)["parameters"] > 3e6


def command_lines(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    lines = [shlex.split(line, comments=True) for line in blocks.replace("\\\n", " ").splitlines()]
    names = {"ensemble-plugins", "ensemble_plugins"}
    return [words[at + 1 :] for words in lines for at, word in enumerate(words) if word in names]


def test_every_command_line_parses_and_its_config_takes_its_options():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    lines = [build_parser().parse_args(line) for page in pages for line in command_lines(page)]
    assert len(lines) > 20
    for args in lines:
        name = getattr(args, "config", None)
        if name not in (None, "CONFIG") and not name.endswith(".pth"):
            job = "detection" if name.startswith("mmdet::") else Path(name).parent.name
            assert load_config(name, args.cfg_options).job == job


def test_the_teachers_snippet_trains_with_timm_alone(python, snippets):
    code = f"{offline(snippets('teachers.md')[0])}print(model.fc.weight.grad.any().item())"
    assert python(code, without=OPTIONAL - {"timm"}).stdout.endswith("True\n")
