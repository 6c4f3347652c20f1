"""The memory layout in which convolutions run fastest."""

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner


@HOOKS.register_module()
class ChannelsLastHook(Hook):
    """Stores the detector's kernels channels last, which its feature maps then follow."""

    def before_run(self, runner: Runner) -> None:
        runner.model.to(memory_format=torch.channels_last)
