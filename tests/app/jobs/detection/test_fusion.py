import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.detection.job import DetectionJob

JOB = DetectionJob()


def output(*rows):
    """Each row is x1, y1, x2, y2, the score and the label. An ellipse repeats the first five."""
    values = torch.tensor(rows).float().view(-1, 6)
    found = InstanceData(bboxes=values[:, :4], scores=values[:, 4], labels=values[:, 5].long())
    found.ellipses = values[:, :5]
    return [DetDataSample(metainfo={"img_id": 7}, pred_instances=found)]


def test_boxes_that_agree_are_averaged_by_score_and_a_lone_one_loses_score():
    first = output([0, 0, 10, 10, 0.9, 0], [50, 50, 60, 60, 0.8, 1])
    second = output([0, 0, 14, 10, 0.3, 0], [5, 5, 5, 9, 0.9, 0])
    (sample,) = JOB.combine([first, second])
    fused = sample.pred_instances
    torch.testing.assert_close(fused.bboxes, torch.tensor([[0.0, 0, 11, 10], [50, 50, 60, 60]]))
    torch.testing.assert_close(fused.ellipses[:, :4], fused.bboxes)
    assert fused.scores.tolist() == pytest.approx([0.6, 0.4])
    assert (fused.labels.tolist(), sample.img_id) == ([0, 1], 7)
    assert first[0].pred_instances.scores[0] == pytest.approx(0.9)


def test_members_that_find_nothing_count_too():
    (nothing,) = JOB.combine([output(), output()])
    assert nothing.pred_instances.bboxes.shape == (0, 4)
    (one,) = JOB.combine([output(), output([0, 0, 9, 9, 0.8, 0])])
    assert one.pred_instances.scores.tolist() == pytest.approx([0.4])


def test_a_member_is_the_runners_model_and_cannot_be_taught(demo_run):
    checkpoint = Checkpoint.read(demo_run("detection") / "final.pth")
    model = JOB.load_model(checkpoint)
    assert not model.training
    torch.testing.assert_close(dict(model.state_dict()), dict(checkpoint.state_dict))
    with pytest.raises(ValueError, match="merge by averaging"):
        JOB.teach(model, [model])
