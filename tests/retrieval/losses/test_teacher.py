import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses, testers, trainers
from torch import nn
from torch.utils.data import TensorDataset

from ensemble_plugins import Teachers
from ensemble_plugins.retrieval import BIEREmbedder, BIERLoss, RecallCalculator, TeacherLoss


def test_the_loss_is_that_of_a_naive_loop():
    loss_fn, embeddings, teacher = TeacherLoss(6, [4]), torch.randn(5, 6), torch.randn(5, 4)
    centred, expected = teacher - teacher.mean(0), 0
    standard = (embeddings - embeddings.mean(0)) / embeddings.std(0, correction=0)
    for row in range(5):
        others = [other for other in range(5) if other != row]
        ours, theirs = (
            (F.cosine_similarity(each[row], each[others]) / 0.1).softmax(0)
            for each in (embeddings, centred)
        )
        predicted = loss_fn.projections[0](standard[row])
        expected += 1 - F.cosine_similarity(predicted, centred[row], 0)
        expected += (theirs * (theirs / ours).log()).sum()
    assert loss_fn(embeddings, ref_emb=[teacher]).item() == pytest.approx(expected.item() / 5, 1e-3)


def test_vectors_of_other_widths_or_images_are_refused():
    for vectors in ([torch.randn(5, 3)], [torch.randn(4, 4)], None):
        with pytest.raises(ValueError, match="teachers' vectors"):
            TeacherLoss(6, [4])(torch.randn(5, 6), ref_emb=vectors)


def test_pmls_own_trainer_teaches_and_its_tester_sees_the_gain():
    """The labels are random, so all that the student learns of the classes is its teacher's."""
    classes = torch.arange(96) % 6
    images = torch.cat([torch.eye(6)[classes], 2 * torch.randn(96, 10)], 1)
    teachers, cpu = Teachers([nn.ZeroPad1d((0, -10))]), torch.device("cpu")
    shared = {"dataloader_num_workers": 0, "data_device": cpu}

    def recall(weight):
        torch.manual_seed(0)
        trunk, embedder = nn.Linear(16, 16), BIEREmbedder(16, (3, 5))
        taught = TeacherLoss(8, [6]).watch(trunk, teachers)
        loss = losses.MultipleLosses([BIERLoss(embedder), taught], weights=[0.1, weight])
        models = nn.ModuleList([trunk, embedder, loss])
        trainers.MetricLossOnly(
            models={"trunk": trunk, "embedder": embedder},
            optimizers={"trunk_optimizer": torch.optim.Adam(models.parameters(), 0.05)},
            batch_size=32,
            loss_funcs={"metric_loss": loss},
            dataset=TensorDataset(images, torch.randint(6, (96,))),
            **shared,
        ).train(num_epochs=10)
        tester = testers.GlobalEmbeddingSpaceTester(
            accuracy_calculator=RecallCalculator(), **shared
        )
        scores = tester.test({"val": TensorDataset(images, classes)}, 0, trunk, embedder)
        return scores["val"]["recall_at_1_level0"]

    assert recall(1.0) > 0.9 > 0.6 > recall(0.0)
