"""The default recipe in a plain loop: python examples/timm_loop.py DATA [--teacher NAME ...]

DATA holds train/, val/ and test/, each with a folder per class.
"""

import argparse
import time
from pathlib import Path

import timm
import torch
from timm.data import create_transform, resolve_data_config
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from ensemble_plugins import Indexed, Teachers, find_learning_rate
from ensemble_plugins.classification import EnsembleTask, calibrate, fold, linear_probe, wrap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=24)
parser.add_argument("--teacher", action="append", help="a timm name or a checkpoint; repeatable")
parser.add_argument("--unlabelled", type=Path, help="a folder of folders of further images")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
if args.unlabelled and not args.teacher:
    parser.error("--unlabelled needs a --teacher to label the images")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(args.seed)

classes = len(ImageFolder(args.data / "train").classes)
model = timm.create_model(args.model, pretrained=True, num_classes=classes)
model.to(device, memory_format=torch.channels_last)
images = resolve_data_config({"img_size": args.size}, model=model)
plain = create_transform(**images)
cropped = create_transform(**images, is_training=True, scale=(0.4, 1), color_jitter=None)
train, val, test = (ImageFolder(args.data / part, plain) for part in ("train", "val", "test"))
extra, cropped_extra = (
    args.unlabelled and ImageFolder(args.unlabelled, t) for t in (plain, cropped)
)
data = Indexed(ImageFolder(args.data / "train", cropped), unlabelled=cropped_extra)
loader = DataLoader(data, 32, shuffle=True, drop_last=True)
steps = args.epochs * len(loader)

rate, teachers = find_learning_rate(model, train), None
if args.teacher:  # each sees each image once, here
    teachers = Teachers(args.teacher, size=max(args.size, 160))
    print("weights:", teachers.fit(train, student=model, val=val, unlabelled=extra).weights)
wrap(model, teachers=teachers, teacher_steps=0.8 * steps)
linear_probe(model, Indexed(train, unlabelled=extra))

task = EnsembleTask(model, torch.nn.CrossEntropyLoss(label_smoothing=0.1))
new = [*model.get_classifier().parameters(), *model.ensemble.parameters()]
pretrained = [weight for weight in model.parameters() if not any(weight is own for own in new)]
groups = [{"params": pretrained}, {"params": new, "lr": max(2 * rate, 1e-3)}]
optimiser = torch.optim.AdamW(groups, rate, weight_decay=0.05, fused=True)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimiser, lambda step: min(1, (step + 1) / 20) * (1 - 0.5 * step / steps)
)
# An average that always looks back about a quarter of the steps so far.
average = AveragedModel(model, avg_fn=lambda old, new, count: old.lerp(new, 4 / (count + 4)))

started = time.perf_counter()
for _ in range(args.epochs):
    for number, (batch, labels, ids) in enumerate(loader):
        batch = batch.to(device, memory_format=torch.channels_last)
        loss = task(batch, labels.to(device), ids)["loss"]
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimiser.step()
        schedule.step()
        if number % 4 == 0:
            average.update_parameters(model)
print(f"a step: {1000 * (time.perf_counter() - started) / steps:.1f} ms")

stock = fold(average.module)
update_bn(DataLoader(train, 32, shuffle=True, drop_last=True), stock, device)
calibrate(stock.eval(), val)
with torch.no_grad():
    right = sum((stock(x.to(device)).argmax(1).cpu() == y).sum() for x, y in DataLoader(test, 32))
print(f"accuracy: {right / len(test):.4f}")
