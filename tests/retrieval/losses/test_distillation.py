import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import reducers

from ensemble_plugins.retrieval import SimilarityDistillationLoss

OBJECTIVES = ["squared", "relaxed_contrastive"]


def naive_term(objective, student, teachers, i, j):
    def cosine(vectors, a, b):
        return F.cosine_similarity(vectors[a], vectors[b], dim=0).item()

    target = sum(cosine(teacher, i, j) for teacher in teachers) / len(teachers)
    if objective == "squared":
        return (cosine(student, i, j) - target) ** 2
    distances = [math.dist(F.normalize(student)[i], other) for other in F.normalize(student)]
    label, ratio = math.exp(-(2 - 2 * target) / 0.7), distances[j] * len(student) / sum(distances)
    return label * ratio**2 + (1 - label) * max(0, 1 - ratio) ** 2


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_equals_a_loop_over_all_pairs_or_mined_ones(objective):
    student, teachers = torch.randn(6, 4), [torch.randn(6, 3), 9 * torch.randn(6, 8)]
    pairs = itertools.permutations(range(6), 2)
    terms = {pair: naive_term(objective, student, teachers, *pair) for pair in pairs}
    loss = SimilarityDistillationLoss(objective, 0.7)(student, ref_emb=teachers)
    assert loss.item() == pytest.approx(sum(terms.values()) / 30, rel=1e-4)
    summed = SimilarityDistillationLoss(objective, 0.7, reducer=reducers.SumReducer())
    triplet = tuple(torch.tensor([[0], [1], [4]]))
    mined = summed(student, torch.arange(6) // 2, triplet, ref_emb=teachers)
    assert mined.item() == pytest.approx(terms[0, 1] + terms[0, 4], rel=1e-4)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_only_the_student_gets_a_gradient(objective):
    student, teacher = (torch.randn(5, 3, dtype=torch.double, requires_grad=True) for _ in "st")
    loss = SimilarityDistillationLoss(objective)
    assert torch.autograd.gradcheck(lambda vectors: loss(vectors, ref_emb=teacher), student)
    loss(student, ref_emb=teacher).backward()
    assert teacher.grad is None


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("student", [torch.ones(4, 3), torch.ones(1, 3), torch.eye(3).bfloat16()])
def test_equal_vectors_one_image_and_half_precision_stay_finite(objective, student):
    student = student.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = SimilarityDistillationLoss(objective)(student, ref_emb=torch.randn(len(student), 5))
    loss.backward()
    assert loss.isfinite()
    assert student.grad.isfinite().all()


@pytest.mark.parametrize("teacher", [None, [], torch.ones(3, 2), torch.ones(4)])
def test_the_teacher_must_have_seen_the_same_images(teacher):
    with pytest.raises(ValueError, match="same 4 images as ref_emb="):
        SimilarityDistillationLoss()(torch.ones(4, 2), torch.arange(4), ref_emb=teacher)


def test_the_manuals_distillation(snippets):
    (code,) = (code for code in snippets("retrieval.md") if "DistillationLoss(" in code)
    exec(code, names := {})
    assert names["student"].weight.grad.any()
