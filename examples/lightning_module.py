"""Members drawn anew under Lightning's Trainer: python examples/lightning_module.py DATA

DATA holds train/ and test/, each with a folder per class.
"""

import argparse
from pathlib import Path

import lightning
import timm
import torch
from timm.data import create_transform, resolve_data_config
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from ensemble_plugins import find_learning_rate
from ensemble_plugins.classification import EnsembleTask, fold, linear_probe, wrap


class Classifier(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, rate: float) -> None:
        super().__init__()
        self.task = EnsembleTask(model, torch.nn.CrossEntropyLoss(label_smoothing=0.1))
        self.rate = rate

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.task(*batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate, weight_decay=0.05)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=24)
args = parser.parse_args()
lightning.seed_everything(0)

classes = len(ImageFolder(args.data / "train").classes)
model = timm.create_model(args.model, pretrained=True, num_classes=classes)
images = resolve_data_config({"img_size": args.size}, model=model)
train, test = (ImageFolder(args.data / p, create_transform(**images)) for p in ("train", "test"))
cropped = create_transform(**images, is_training=True, scale=(0.4, 1), color_jitter=None)

rate = find_learning_rate(model, train)
wrap(model)
linear_probe(model, train)

average = lightning.pytorch.callbacks.WeightAveraging(
    avg_fn=lambda old, new, count: old + (new - old) * 4 / (count + 4)
)
trainer = lightning.Trainer(max_epochs=args.epochs, callbacks=[average], gradient_clip_val=5)
loader = DataLoader(ImageFolder(args.data / "train", cropped), 32, shuffle=True, drop_last=True)
trainer.fit(Classifier(model, rate), loader)

stock = fold(model).cpu().eval()
with torch.no_grad():
    right = sum((stock(x).argmax(1) == y).sum() for x, y in DataLoader(test, 32))
print(f"accuracy: {right / len(test):.4f}")
