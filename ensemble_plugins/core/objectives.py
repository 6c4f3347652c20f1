"""How a classifier's members are trained. Member logits are ``(members, batch, classes)``."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Criterion = Callable[[Tensor, Tensor], Tensor]
_PRIME = 2**31 - 1
_MOST_AT_ONCE = 2**21  # logits, of which a criterion keeps several copies


def log_mean_probability(logits: Tensor) -> Tensor:
    """Return the log of the members' mean probabilities, which is itself a vector of logits."""
    return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))


def is_labelled(targets: Tensor) -> Tensor:
    """Mark the samples whose target is neither -1 nor a row of -1, shape ``(batch,)``."""
    return (targets >= 0).reshape(len(targets), -1).all(1)


def member_loss(
    criterion: Criterion,
    logits: Tensor,
    targets: Tensor,
    counts: Tensor | None = None,
    total: int | None = None,
) -> Tensor:
    """Apply a mean-reducing criterion to every member.

    Member m sees sample i ``counts[m, i]`` times, and by default once. ``total`` is the sum of
    the counts. Passing it saves a synchronisation with the GPU.
    """
    members, batch, _ = logits.shape
    if counts is None and logits.numel() > _MOST_AT_ONCE:
        # One member at a time, and again in the backward pass, so that only the logits are kept.
        each = [checkpoint(criterion, own, targets, use_reentrant=False) for own in logits]
        return torch.stack(each).mean()
    if counts is None:
        return criterion(logits.flatten(0, 1), torch.cat([targets] * members))
    rows = torch.arange(members * batch, device=logits.device)
    rows = rows.repeat_interleave(counts.flatten(), output_size=total)
    if len(rows) == 0:
        return 0 * logits.sum()
    return criterion(logits.flatten(0, 1)[rows], targets[rows % batch])


@torch.no_grad()
def best_members(logits: Tensor, targets: Tensor, k: int) -> Tensor:
    """Mark each sample's ``k`` members of lowest cross-entropy, shape ``(members, batch)``."""
    repeated = targets.expand(len(logits), *targets.shape).flatten(0, 1)
    losses = F.cross_entropy(logits.flatten(0, 1), repeated, reduction="none")
    best = losses.view(logits.shape[:2]).topk(k, dim=0, largest=False).indices
    return torch.zeros(logits.shape[:2], dtype=torch.long, device=logits.device).scatter(0, best, 1)


def bootstrap_counts(sample_ids: Tensor, members: int) -> Tensor:
    """Return how often each sample is in each member's bootstrap sample, ``(members, batch)``.

    The counts are Poisson with mean 1, and are a hash of the id and the member, so they stay the
    same across epochs, ranks and restarts with nothing stored.
    """
    state = sample_ids.long() * members + torch.arange(members, device=sample_ids.device)[:, None]
    for _ in range(4):
        state = (state % _PRIME + 1) * 742_938_285 % _PRIME
        state = state ^ (state >> 15)
    factorials = torch.arange(1, 11, device=state.device).lgamma().exp()
    return torch.bucketize(state / 2**31, (math.exp(-1) / factorials).cumsum(0))


def distillation_loss(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return the mean of T² · KL(teacher ‖ member). No gradient reaches the teacher."""
    students = (logits / temperature).log_softmax(2)
    target = (teacher.detach() / temperature).log_softmax(1)
    return temperature**2 * (target.exp() * (target - students)).sum(2).mean()


def as_rows(labels: Tensor, classes: int) -> Tensor:
    """Return class numbers as one-hot rows, and -1 as a row of zeros. Rows stay as they are."""
    numbers = torch.arange(classes, device=labels.device)
    return (labels if labels.ndim > 1 else labels[:, None] == numbers).float()
