"""What a checkpoint says about its model, whichever trainer wrote it."""

import ast
import copy
import pprint
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ensemble_plugins.io.formats import job_of
from ensemble_plugins.io.weights import non_finite, read_weights

FORMAT_VERSION = 1


class _DictCalls(ast.NodeTransformer):
    """Rewrites ``dict(a=1)`` as ``{"a": 1}``, so that it is a literal."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.func, ast.Name) or node.func.id != "dict":
            return node
        if node.args:
            return node.args[0]
        keys: list[ast.expr | None] = [ast.Constant(item.arg) for item in node.keywords]
        return ast.Dict(keys, [item.value for item in node.keywords])

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def parse_config(text: str) -> dict[str, Any]:
    """Read the config text in a checkpoint as data. mmengine would execute it."""
    config = {}
    for statement in _DictCalls().visit(ast.parse(text)).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                config[name] = ast.literal_eval(value)
            case _:
                raise ValueError(f"line {statement.lineno} is not an assignment")
    return config


def config_text(config: dict[str, Any]) -> str:
    """Return a config as the text that ``parse_config`` and mmengine both read."""
    text = "".join(
        f"{key} = {pprint.pformat(value, sort_dicts=False)}\n" for key, value in config.items()
    )
    # mmengine expands {{...}} in a file's text, even inside a string such as a class's name.
    return text.replace("{{", r"{\x7b")


# While it trains, DDQ gives its decoder a second name for some layers of its head.
_ALIASES = "decoder.aux_reg_branches."


def without(weights: dict[str, Tensor], unwanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """Return a copy that lacks some of the weights, and keeps the layers' version numbers."""
    kept = copy.copy(weights)
    for key in filter(unwanted, weights):
        del kept[key]
    return kept


@dataclass
class Checkpoint:
    path: Path
    content: dict[str, Any]
    members: tuple["Checkpoint", ...] = ()
    """In a merge, the trained models that this one stands for. They are not saved."""

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        checkpoint = cls(Path(path), read_weights(Path(path)))
        version = checkpoint.meta.get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version!r} and this release reads version "
                f"{FORMAT_VERSION}: upgrade ensemble-plugins"
            )
        checkpoint.meta.pop("config", None)  # Runner.resume would execute it
        return checkpoint

    @property
    def meta(self) -> dict[str, Any]:
        meta = self.content.get("meta")
        return meta if isinstance(meta, dict) else {}

    @property
    def state_dict(self) -> dict[str, Tensor]:
        return self.content.get("state_dict", self.content)

    @property
    def classes(self) -> list[str]:
        return list(self.meta.get("dataset_meta", {}).get("classes", ()))

    @property
    def multi_label(self) -> bool:
        """Whether a classifier's outputs are sigmoids. Bare weights are so only if declared."""
        return bool(self.meta.get("multi_label") or self.config.get("model", {}).get("multi_label"))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The training config. Empty unless mmengine's Runner wrote the checkpoint."""
        try:
            return parse_config(self.meta.get("cfg", ""))
        except (SyntaxError, ValueError) as error:
            raise ValueError(
                f"the config inside {self.path} holds code, which is never run: "
                "train with a config of plain values"
            ) from error

    @property
    def normalisation(self) -> dict[str, Any]:
        """The stored ``mean`` and ``std``. Without them, those of the timm model apply."""
        return self.meta.get("preprocessing") or self.config["model"].get("preprocessing") or {}

    @property
    def resizing(self) -> dict[str, Any]:
        """How a classifier's or embedder's test images were resized, as a data set's keywords."""
        tested = {"crop_share": 1.0, "interpolation": "bicubic"}
        tested |= self.config["test_dataloader"]["dataset"]
        keys = ("size", "crop_share", "interpolation", "crop_mode")  # the last only if it was set
        return {key: tested[key] for key in keys if key in tested}

    @property
    def levels(self) -> list[float] | None:
        """The values that the model saw as black and white, in images of more than 8 bits."""
        return (self.config.get("test_dataloader") or {}).get("dataset", {}).get("levels")

    def with_meta(self, **meta: Any) -> "Checkpoint":
        return Checkpoint(self.path, {**self.content, "meta": self.meta | meta}, self.members)

    @property
    def job(self) -> str:
        if job := job_of(self.content, self.config):
            return job
        raise ValueError(
            f"{self.path} does not say which model it belongs to: name its timm model, as in "
            "--model resnet18"
        )

    def load_into(self, model: nn.Module, state_dict: dict[str, Tensor] | None = None) -> None:
        """Load the weights, refusing any that are missing, left over, misshapen or not finite."""
        by_design = non_finite(dict(model.named_buffers()))  # such as a mask
        weights = self.state_dict if state_dict is None else state_dict
        try:
            model.load_state_dict(without(weights, lambda key: key.startswith(_ALIASES)))
        except RuntimeError as error:
            reason = str(error).splitlines()[-1].strip()[:200]
            raise ValueError(
                f"{self.path} does not fit the model ({reason}): "
                "use the model and the options that it was trained with"
            ) from error
        if bad := non_finite(model.state_dict()) - by_design:
            raise ValueError(
                f"{self.path} holds weights that are not finite, such as {min(bad)}: "
                "its training diverged, so train again at a lower rate"
            )
