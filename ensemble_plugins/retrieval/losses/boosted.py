"""Online boosting around a pytorch-metric-learning loss."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.losses import BaseMetricLossFunction, TripletMarginLoss
from pytorch_metric_learning.reducers import BaseReducer, DoNothingReducer, MultipleReducers
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_triplets
from torch import Tensor, nn

from ensemble_plugins.core.boosting import mix_in, normalised_members
from ensemble_plugins.retrieval.losses.base import CompositeLoss
from ensemble_plugins.retrieval.losses.pair_losses import BinomialDevianceLoss
from ensemble_plugins.retrieval.losses.weighting import choose_weighting, term_weights
from ensemble_plugins.retrieval.network.embedder import check_sizes

# The axis along which PML's proxies and classifiers have the embedding's width.
_EMBEDDING_AXES = {"proxies": 1, "W": 0, "fc": 0}


def _for_member(base: Any, start: int, size: int, total: int) -> Any:
    """Return a copy of the loss whose proxies or classifier are the member's slice."""
    loss = copy.deepcopy(base)
    for name, parameter in base.named_parameters(recurse=False):
        if parameter.ndim != 2:
            continue
        axis = _EMBEDDING_AXES.get(name, int(parameter.shape[1] == total))
        if parameter.shape[axis] != total:
            raise ValueError(
                f"{type(base).__name__} was made for {parameter.shape[axis]} dimensions: "
                f"give it embedding_size={total}, the sum of the members' sizes"
            )
        part = parameter.detach().narrow(axis, start, size).clone()
        setattr(loss, name, nn.Parameter(part, parameter.requires_grad))
    return loss


def _with_matrix(loss: Any, replace: Callable[[Tensor], Tensor], *arguments: Any) -> dict[str, Any]:
    """Return the loss's terms, with its matrix of distances passed through ``replace``."""
    with loss.distance.register_forward_hook(lambda _module, _inputs, matrix: replace(matrix)):
        return loss.compute_loss(*arguments)


def _is_boostable(loss: Any, size: int) -> bool:
    """Try on a small batch whether the loss computes exactly one matrix of distances."""
    loss, matrices = copy.deepcopy(loss).cpu().float(), []

    def cut(matrix: Tensor) -> Tensor:
        matrices.append(matrix.detach().requires_grad_())
        return matrices[-1]

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        embeddings, labels = torch.randn(8, size, requires_grad=True), torch.arange(8) // 4
        try:
            _with_matrix(loss, cut, embeddings, labels, None, embeddings, labels)
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            return False
    return len(matrices) == 1


class BoostedLoss(CompositeLoss):
    """Trains each member of an embedding on what the members before it still get wrong.

    Args:
        sizes: each member's width. The embeddings may be any tensor of their total width.
        base_loss: a PML loss, by default binomial deviance. It is copied for each member, with
            that member's slice of any proxies, so optimise the parameters of *this* loss.
        weighting: how the earlier members' similarities weight the pairs for the next member.
            docs/retrieval.md lists the choices.
        reducer: replaces the base loss's reducer.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        base_loss: BaseMetricLossFunction | None = None,
        weighting: str = "auto",
        reducer: BaseReducer | None = None,
        **kwargs: Any,
    ) -> None:
        base = BinomialDevianceLoss() if base_loss is None else copy.deepcopy(base_loss)
        refusal = ValueError(
            f"{type(base).__name__} cannot be boosted, since it is not a function of one matrix "
            "of similarities: use a pair, triplet, proxy or classification loss"
        )
        if not isinstance(base, BaseMetricLossFunction) or isinstance(base, CompositeLoss):
            raise refusal
        if "distance" in kwargs:
            raise ValueError("the distance belongs to the base loss: set it there")
        super().__init__(**kwargs)
        self.sizes, self.weighting = check_sizes(sizes), choose_weighting(base, weighting)
        if reducer is not None:
            base.set_reducer(reducer)
        self.member_losses: Any = nn.ModuleList(
            _for_member(base, sum(sizes[:index]), size, sum(sizes))
            for index, size in enumerate(sizes)
        )
        if not _is_boostable(self.member_losses[-1], sizes[-1]):
            raise refusal
        self.reducer = self._reducer_of_members(base.reducer)

    def _reducer_of_members(self, reducer: Any) -> BaseReducer:
        if isinstance(reducer, DoNothingReducer):
            return reducer
        reducers = {}
        for index, loss in enumerate(self.member_losses):
            for name in loss.sub_loss_names():
                own = reducer
                if isinstance(reducer, MultipleReducers):
                    own = dict(reducer.reducers).get(name, reducer.default_reducer)
                reducers[f"member{index + 1}_{name}"] = own
        return MultipleReducers(reducers)

    def _mix(self, ensemble: Tensor | None, matrix: Tensor, index: int) -> Tensor:
        if ensemble is None:
            return matrix
        distance = self.member_losses[0].distance
        # A p-norm of joined vectors mixes in its p-th power.
        power = distance.p / distance.power if isinstance(distance, LpDistance) else 1
        return mix_in(ensemble**power, matrix**power, index) ** (1 / power)

    def compute_loss(
        self,
        embeddings: Tensor,
        labels: Tensor | None,
        indices_tuple: Any,
        ref_emb: Tensor,
        ref_labels: Tensor | None,
    ) -> dict[str, Any]:
        members = normalised_members(embeddings, self.sizes)
        references = members if ref_emb is embeddings else normalised_members(ref_emb, self.sizes)
        first = self.member_losses[0]
        if isinstance(first, TripletMarginLoss) and labels is not None:  # the same for all members
            count = first.triplets_per_anchor
            indices_tuple = convert_to_triplets(indices_tuple, labels, ref_labels, count)

        running: list[Tensor] = []  # the ensemble's matrix after each member
        own: list[Tensor] = []

        def follow(matrix: Tensor) -> Tensor:
            own.append(matrix.detach())
            running.append(self._mix(running[-1] if running else None, own[-1], len(running)))
            # The ensemble's value with the member's graph gives the member the ensemble's gradient.
            return running[-1] + (matrix - own[-1]) if self.weighting == "gradient" else matrix

        losses: dict[str, Any] = {}
        for index, loss in enumerate(self.member_losses):
            arguments = members[index], labels, indices_tuple, references[index], ref_labels
            terms = _with_matrix(loss, follow, *arguments)
            if len(running) > 1 and self.weighting not in ("gradient", "none"):
                with torch.no_grad():
                    before = _with_matrix(loss, lambda _: running[-2], *arguments)
                summed = torch.stack(own[:-1]).sum(0)
                for name, term in before.items():
                    if torch.is_tensor(term["losses"]):
                        weights = term_weights(loss, self.weighting, term, summed, index)
                        terms[name]["losses"] = terms[name]["losses"] * weights
            loss.add_embedding_regularization_to_loss_dict(terms, members[index])
            losses |= {f"member{index + 1}_{name}": term for name, term in terms.items()}
        return losses
