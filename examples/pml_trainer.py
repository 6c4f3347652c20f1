"""An embedding under a trainer of pytorch-metric-learning: python examples/pml_trainer.py DATA

DATA holds train/ and test/, each with a folder per class. Their classes should differ.
"""

import argparse
from pathlib import Path

import timm
import torch
from pytorch_metric_learning import trainers
from timm.data import create_transform, resolve_data_config
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from ensemble_plugins import find_learning_rate
from ensemble_plugins.retrieval import (
    BIEREmbedder,
    MultiDepthTrunk,
    SplitHeadLoss,
    evaluate,
    whiten,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=12)
args = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)

backbone = timm.create_model(args.model, pretrained=True, num_classes=0)
images = resolve_data_config({"img_size": args.size}, model=backbone)
train, test = (ImageFolder(args.data / p, create_transform(**images)) for p in ("train", "test"))
cropped = create_transform(**images, is_training=True, scale=(0.5, 1), color_jitter=None)

trunk = MultiDepthTrunk(backbone).to(device)
loss = SplitHeadLoss(len(train.classes), sum(trunk.widths)).to(device)
rate = find_learning_rate(trunk, train, factor=1.75)
trainers.MetricLossOnly(
    models={"trunk": trunk},
    optimizers={
        "trunk_optimizer": torch.optim.AdamW(trunk.parameters(), rate, weight_decay=0.05),
        "metric_loss_optimizer": torch.optim.AdamW(loss.parameters(), 3e-3),
    },
    batch_size=32,
    loss_funcs={"metric_loss": loss},
    dataset=ImageFolder(args.data / "train", cropped),
    data_device=device,
    dataloader_num_workers=0,
).train(num_epochs=args.epochs)


@torch.no_grad()
def features_of(data: ImageFolder) -> torch.Tensor:
    return torch.cat([trunk.eval()(x.to(device)).cpu() for x, _ in DataLoader(data, 64)])


embedder = BIEREmbedder(sum(trunk.widths), members=1, embedding_size=min(512, sum(trunk.widths)))
whiten(embedder, features_of(train), torch.tensor(train.targets))
print(f"recall@1: {evaluate(embedder(features_of(test)), test.targets)['recall@1']:.4f}")
