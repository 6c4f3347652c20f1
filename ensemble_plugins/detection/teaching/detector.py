"""A detector that also learns from members and teachers, and deploys as the stock one."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine import ConfigDict, MessageHub
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count, check_weight
from ensemble_plugins.detection.teaching.config import TRAINING_ONLY, WHOLE_SIZE
from ensemble_plugins.detection.teaching.maps import PatchMaps, in_rgb, load_maps, rgb_normalisation
from ensemble_plugins.detection.teaching.members import BoxMembers
from ensemble_plugins.detection.teaching.trial import Trial
from ensemble_plugins.detection.teaching.whole_images import WholeImages
from ensemble_plugins.teachers.fade import Fade
from ensemble_plugins.teachers.frozen import Teachers
from ensemble_plugins.teachers.loading import Source
from ensemble_plugins.teachers.teacher import Teacher

# The image that shows how wide each map is. SSD needs 300 px, and FPG a multiple of 128.
_PROBE = 1, 3, 384, 384
_SHARE = "share_of_teacher_{}"  # kept with the run's progress, which a resumed run gets back
_TRIALS_IN_A_RUN = 10


def _progress() -> Mapping[str, Any]:
    """Return what the ``Runner`` notes of its training, or nothing if none is training."""
    notes = MessageHub.get_current_instance().runtime_info
    return notes if notes.get("loop_stage") == "train" else {}


@MODELS.register_module()
class TaughtDetector(BaseDetector):
    """Trains ``student`` with its own losses, and with those of members and of teachers.

    The student's weights keep their stock names, so stock checkpoints load into it. It adds the
    members' classifiers, and a 1 x 1 convolution for each map and teacher, which export drops. The
    teachers are not saved.

    Args:
        student: the config of any detector with a backbone. Its keys may also be given next to
            ``student``, which is where they are when they are inherited from a ``_base_`` config.
        teachers: timm names, checkpoints or exports. A trained detector teaches the neck, and any
            other model teaches the backbone.
        teacher_weight: a factor on ``loss_teachers``, which is the mean over the teachers.
        taught_share: the fraction of a batch that a teacher runs on, which sets its cost.
        whole_size: the longer side at which a teacher that is no detector sees each whole image,
            once, in place of running on the batches. That needs ``homography_matrix`` and
            ``instances`` among the pipeline's ``meta_keys``. ``None`` turns it off.
        fade: the fraction of a ``Runner``'s training after which the loss of a teacher that is no
            detector has fallen to 0. With ``None``, or outside a ``Runner``, it stays constant.
        trial_steps: the first steps of a ``Runner``, in which a teacher that is no detector does
            not teach, but is compared with the student on the training boxes. It then counts by
            its lead. With 0, or in a run under ten times as long, it counts in full.
        members: into how many groups the channels of the backbone's last two maps are dealt at each
            step. Each group must name every true box alone. With one class that teaches nothing.
        member_weight: a factor on ``loss_members``, which is the mean over both maps.
    """

    student: Any
    projections: Any
    members: Any

    def __init__(
        self,
        student: dict[str, Any],
        teachers: Sequence[Source] | str | None = None,
        teacher_weight: float = 1.0,
        taught_share: float = 0.5,
        whole_size: int | None = WHOLE_SIZE,
        fade: float | None = 0.5,
        trial_steps: int = 32,
        members: int | None = None,
        member_weight: float = 0.5,
        **inherited: Any,
    ) -> None:
        check_weight("teacher_weight", teacher_weight)
        check_weight("member_weight", member_weight)
        if members not in (None, 0):
            check_count("members", members, MAX_MEMBERS)
        if not 0 < taught_share <= 1:
            raise ValueError(f"taught_share must be above 0 and at most 1, got {taught_share!r}")
        if fade is not None:
            check_weight("fade", fade)
        if whole_size is not None:
            check_count("whole_size", whole_size, 4096)
        if trial_steps != 0:
            check_count("trial_steps", trial_steps)
        detector = MODELS.build(ConfigDict({**inherited, **student}))
        if not hasattr(detector, "backbone"):
            raise ValueError(f"{student.get('type')} has no backbone for members or teachers")
        super().__init__()
        shared = "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"
        self.__dict__.update({name: vars(detector)[name] for name in shared}, student=detector)
        self.teacher_weight, self.taught_share, self.fade = teacher_weight, taught_share, fade
        self.teachers: Teachers | None = None
        self.wholes: dict[int, WholeImages] = {}
        self.trial_steps = trial_steps
        self.trials: dict[int, Trial] = {}
        self.member_weight, self.members = member_weight, None
        if members:
            classes = max(getattr(part, "num_classes", 0) for part in self._heads())
            with torch.random.fork_rng([]):
                self.members = BoxMembers(self._probe()[0], classes, members)
        if sources := [teachers] if isinstance(teachers, str) else teachers:
            with torch.random.fork_rng([]):  # a seed starts the student as it does without teachers
                normalisation = rgb_normalisation(self.data_preprocessor)
                self.teachers = Teachers([*map(load_maps, sources)], normalisation)
                self.projections = self._projections(self.teachers)
            for number, teacher in enumerate(self.teachers.teachers):
                if whole_size and isinstance(teacher.network, PatchMaps):
                    self.wholes[number] = WholeImages(teacher, whole_size)

    def _heads(self) -> list[nn.Module]:
        """Return the layers after the backbone, which may itself be a classifier."""
        backbone = set(self.backbone.modules())
        return [part for part in self.modules() if part not in backbone]

    @torch.no_grad()
    def _probe(self) -> list[Any]:
        self.eval()
        _, own = self._watch(lambda: self.extract_feat(torch.zeros(_PROBE)))
        self.train()
        return own

    def _projections(self, teachers: Teachers) -> nn.ModuleList:
        own = self._probe()
        targets = [self._targets(teacher, torch.zeros(_PROBE)) for teacher in teachers.teachers]
        return nn.ModuleList(
            nn.ModuleList(
                nn.Conv2d(each.shape[1], teacher.network.nearest(maps, each).shape[1], 1)
                for each in teacher.network.student_maps(*own)
            )
            for teacher, maps in zip(teachers.teachers, targets, strict=True)
        )

    @torch.no_grad()
    def _targets(self, teacher: Teacher, images: Tensor) -> list[Tensor]:
        assert self.teachers is not None
        rgb = in_rgb(images, self.data_preprocessor)
        return teacher.network.to(images.device)(teacher.adapt(rgb, self.teachers.normalisation))

    def _watch(self, step: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """Return the result of ``step``, and the first maps that backbone and neck gave in it."""
        parts = self.backbone, self.neck if self.with_neck else self.backbone
        outputs: dict[nn.Module, list[Any]] = {part: [] for part in parts}
        with ExitStack() as hooks:
            for part in outputs:
                hook = part.register_forward_hook(lambda part, _, maps: outputs[part].append(maps))
                hooks.enter_context(hook)
            result = step()
        first = (outputs[part][0] for part in parts)
        return result, [[maps] if isinstance(maps, Tensor) else maps for maps in first]

    def _maps_of(
        self, number: int, images: Tensor, samples: list[Any], least: int
    ) -> tuple[list[int], list[Tensor], Tensor]:
        """Return the rows that a teacher teaches, its maps of them, and where those count."""
        assert self.teachers is not None
        shown = torch.zeros_like(images[:, :1])
        for mask, sample in zip(shown, samples, strict=True):
            mask[:, : sample.img_shape[0], : sample.img_shape[1]] = 1
        if whole := self.wholes.get(number):
            rows = [row for row, sample in enumerate(samples) if whole.can_recall(sample)]
            if len(rows) >= least:
                views, inside = whole.recall([samples[row] for row in rows], images)
                return rows, [views], inside * F.interpolate(shown[rows], inside.shape[2:])
        maps = self._targets(self.teachers.teachers[number], images[:least])
        return [*range(least)], maps, shown[:least]

    def _is_on_trial(self, number: int) -> bool:
        assert self.teachers is not None
        progress = _progress()
        return (
            0 < _TRIALS_IN_A_RUN * self.trial_steps <= progress.get("max_iters", 0)
            and not self.teachers.teachers[number].network.knows_boxes
            and _SHARE.format(number) not in progress
        )

    def _try(self, number: int, images: Tensor, samples: list[Any], own: Any, least: int) -> None:
        """Add a batch to a teacher's trial, and after the last one note the teacher's share."""
        assert self.teachers is not None
        rows, maps, _ = self._maps_of(number, images, samples, least)
        trial = self.trials.setdefault(number, Trial())
        trial.add(maps, [each[rows] for each in own], [samples[n] for n in rows], images.shape[2:])
        if trial.batches == self.trial_steps:
            share = self.trials.pop(number).verdict(self.teachers.teachers[number].name)
            MessageHub.get_current_instance().update_info(_SHARE.format(number), share)

    def _strengths(self) -> list[float]:
        """Return the factor on each teacher's loss at the present step."""
        assert self.teachers is not None
        progress, fade = _progress(), Fade()
        if progress:
            fade.follow(self.fade, progress["iter"], progress["max_iters"])
        return [
            1.0
            if teacher.network.knows_boxes
            else fade.strength * progress.get(_SHARE.format(number), not self._is_on_trial(number))
            for number, teacher in enumerate(self.teachers.teachers)
        ]

    def _distil(self, images: Tensor, samples: list[Any], own: list[Any], least: int) -> Tensor:
        assert self.teachers is not None
        terms = []
        trios = zip(self.teachers.teachers, self.projections, self._strengths(), strict=True)
        for number, (teacher, layers, strength) in enumerate(trios):
            if not strength:  # DDP needs a gradient for every weight
                terms.append(0 * torch.stack([each.sum() for each in layers.parameters()]).sum())
                continue
            rows, maps, shown = self._maps_of(number, images, samples, least)
            pairs = zip(layers, teacher.network.student_maps(*own), strict=True)
            predictions = [layer(each[rows]) for layer, each in pairs]
            boxes = [get_box_tensor(samples[row].gt_instances.bboxes) for row in rows]
            terms.append(strength * teacher.network.loss(predictions, maps, shown, boxes))
        return torch.stack(terms).mean()

    def _teacher_loss(self, images: Tensor, samples: list[Any], own: list[Any]) -> Tensor:
        least = math.ceil(self.taught_share * len(samples))
        terms = [self._distil(images, samples, own, least)]
        extra = [each.unlabelled for each in samples[:least] if "unlabelled" in each]
        if extra and any(self._strengths()):
            more = self.data_preprocessor({"inputs": extra}, False)["inputs"]
            # Some detectors leave it to their pipeline to pad to the neck's coarsest stride.
            more = F.pad(more, (0, -more.shape[3] % 32, 0, -more.shape[2] % 32))
            _, maps = self._watch(lambda: self.extract_feat(more))
            unboxed = InstanceData(bboxes=more.new_zeros(0, 4))
            shapes = ({"img_shape": each.shape[1:]} for each in extra)
            blank = [DetDataSample(metainfo=shape, gt_instances=unboxed) for shape in shapes]
            terms.append(self._distil(more, blank, maps, len(extra)))
        for number in filter(self._is_on_trial, range(len(self.projections))):
            self._try(number, images, samples, own[0], least)
        return torch.stack(terms).mean()

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> dict[str, Any]:
        images, samples = batch_inputs, batch_data_samples
        if not torch.is_grad_enabled():  # as when batch norm is measured
            return self.student.loss(images, samples)
        losses, own = self._watch(lambda: self.student.loss(images, samples))
        if self.members:
            named = self.members(own[0], samples, images.shape[2:])
            losses["loss_members"] = self.member_weight * named
        if self.teachers:
            losses["loss_teachers"] = self.teacher_weight * self._teacher_loss(images, samples, own)
        return losses

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Take weights that were trained with other teachers and members, or with none."""
        for start in (prefix + name for name in TRAINING_ONLY):
            own, given = (
                {key: value for key, value in weights.items() if key.startswith(start)}
                for weights in (self.state_dict(prefix=prefix), state_dict)
            )
            if {k: v.shape for k, v in given.items()} != {k: v.shape for k, v in own.items()}:
                for key in given:
                    del state_dict[key]
                state_dict.update(own)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def init_weights(self) -> None:
        self.student.init_weights()

    def train(self, mode: bool = True) -> nn.Module:
        self.training = mode
        self.student.train(mode)
        return self

    def extract_feat(self, batch_inputs: Tensor) -> Any:
        return self.student.extract_feat(batch_inputs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self.student.predict(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.student._forward(*args, **kwargs)
