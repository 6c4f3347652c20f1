import pytest
import torch
import torch.nn.functional as F

from ensemble_plugins.retrieval import TeacherLoss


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
