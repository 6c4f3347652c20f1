"""The memory layout in which convolutions run fastest."""

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ensemble_plugins.core.memory_format import channels_last
from ensemble_plugins.detection.host import mmcv_ops
from ensemble_plugins.detection.host.compiled_ops import is_mmcv_op


@HOOKS.register_module()
class ChannelsLastHook(Hook):
    """Stores the detector's kernels channels last, which its feature maps then follow.

    A detector with a compiled layer of mmcv's, such as RoIAlign or a deformable convolution, is
    left as it is: those read memory as if it were channels first.
    """

    def before_run(self, runner: Runner) -> None:
        if mmcv_ops.are_compiled() and any(map(is_mmcv_op, runner.model.modules())):
            return
        channels_last(runner.model)
