"""A training script that knows only timm, and uses its task as timm's ``train.py`` does.

That script is in none of timm's packages, so this one takes its place where there is no checkout.
"""

import argparse

import torch
from timm import create_model, utils
from timm.data import Mixup, create_dataset, create_loader, resolve_data_config
from timm.optim import create_optimizer_v2
from timm.task import ClassificationTask, load_task_ema_checkpoint, resume_task_checkpoint


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--data-dir", "--model", "--output", "--resume"):
        parser.add_argument(flag)
    for flag in ("--num-classes", "--img-size", "--epochs"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--model-kwargs", nargs="*", default={}, action=utils.ParseKwargs)
    parser.add_argument("--grad-checkpointing", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = create_model(args.model, num_classes=args.num_classes, **args.model_kwargs)
    if args.grad_checkpointing:
        model.set_grad_checkpointing(enable=True)
    optimizer = create_optimizer_v2(model, "sgd", lr=0.05, weight_decay=1e-4, layer_decay=0.8)
    batches = create_loader(
        create_dataset("", args.data_dir),
        input_size=resolve_data_config(vars(args), model=model)["input_size"],
        batch_size=8,
        is_training=True,
        no_aug=True,
        use_prefetcher=False,
        num_workers=0,
        persistent_workers=False,
    )
    mixup = Mixup(mixup_alpha=0.2, prob=0, num_classes=args.num_classes)  # soft, smoothed targets

    task = ClassificationTask(
        model=model,
        criterion_kwargs={"soft_targets": True},
        device=torch.device("cpu"),
        verbose=False,
    )
    first_epoch = (
        resume_task_checkpoint(task, args.resume, optimizer=optimizer) if args.resume else 0
    )
    task.setup_ema(decay=0.5)
    if args.resume:
        load_task_ema_checkpoint(task, args.resume)
    saver = utils.CheckpointSaver(model, optimizer, args, checkpoint_dir=args.output, task=task)

    for epoch in range(first_epoch, args.epochs):
        torch.manual_seed(epoch)
        for step, (images, labels) in enumerate(batches, epoch * len(batches)):
            optimizer.zero_grad()
            with task.no_sync():
                loss = task(*mixup(images, labels))["loss"]
                loss.backward()
            utils.dispatch_clip_grad(task.get_clip_parameters(), 5)
            optimizer.step()
            task.update_ema(step=step)
        saver.save_checkpoint(epoch, metric=-loss.item())


if __name__ == "__main__":
    main()
