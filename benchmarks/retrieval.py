"""Prints the retrieval ablation table of docs/results.md.

The backbone is frozen and its features are computed once. The validation split alone is read.
"""

import argparse
import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch
from pytorch_metric_learning import distances, losses
from torch import Tensor

from ensemble_plugins import retrieval
from ensemble_plugins.engine.data import Normalise, image_batches
from ensemble_plugins.engine.networks import create_network
from ensemble_plugins.retrieval.components import ClassBalancedSampler, RetrievalImages
from ensemble_plugins.retrieval.model import INITIALISATIONS

BATCH, PER_CLASS, DEPTHS = 60, 5, 4
LOSSES = {
    "binomial deviance": retrieval.BinomialDevianceLoss(),
    "contrastive": retrieval.SquaredContrastiveLoss(),
    "triplet": losses.TripletMarginLoss(0.01, distance=distances.CosineSimilarity()),
    "multi-similarity": losses.MultiSimilarityLoss(),
}


@dataclass(frozen=True)
class Recipe:
    loss: str = "binomial deviance"
    members: int = 3
    dimensions: int = 512
    weighting: str = "auto"
    initialisation: str = "orthogonal"
    diversity: str = "none"
    diversity_weight: float | None = None
    own_depths: bool = False
    one_loss: bool = False
    """Train the members as one embedding, which leaves only the diversity penalty."""


def recipes() -> dict[str, Recipe]:
    single, abier = Recipe(members=1), Recipe(diversity="activation")
    rows = {
        "single": single,
        "single, with the activation penalty": replace(abier, one_loss=True),
        "split only": Recipe(weighting="none"),
        "boosted": Recipe(),
        "boosted, gentle weights": Recipe(weighting="gentle"),
        "boosted, derivative weights": Recipe(weighting="derivative"),
        "boosted, diverse initialisation": Recipe(initialisation="diversify"),
        "boosted, adversarial loss": Recipe(diversity="adversarial"),
        "boosted, activation loss (A-BIER)": abier,
    }
    rows |= {f"A-BIER, weight {w}": replace(abier, diversity_weight=w) for w in (0.1, 0.3, 1.0)}
    rows |= {f"A-BIER, {m} members": replace(abier, members=m) for m in (2, 4)}
    changes: dict[str, Any] = {f"{d} dimensions": {"dimensions": d} for d in (128, 256, 1024)}
    changes |= {name: {"loss": name} for name in list(LOSSES)[1:]}
    modern: dict[str, Any] = {"loss": "multi-similarity", "initialisation": "whiten"}
    changes["multi-similarity, whitened"] = modern
    for name, change in changes.items():
        rows[f"single, {name}"] = replace(single, **change)
        rows[f"A-BIER, {name}"] = replace(abier, **change)
    default = replace(abier, **modern, own_depths=True)
    return rows | {
        "the same, a depth for each member (default)": default,
        "default without boosting": replace(default, weighting="none"),
        "default without diversity": replace(default, diversity="none"),
    }


@torch.no_grad()
def features_by_depth(trunk: retrieval.MultiDepthTrunk, images: RetrievalImages) -> list[Tensor]:
    scale, paths = Normalise(trunk.backbone.pretrained_cfg).scale, [s.path for s in images.samples]
    batches = image_batches(paths, images.size, images.crop_share, "features")
    return list(torch.cat([trunk(scale(batch)) for batch in batches]).split(trunk.widths, dim=1))


def run(
    recipe: Recipe, splits: list[tuple[RetrievalImages, list[Tensor]]], steps: int, seed: int
) -> dict[str, float]:
    torch.manual_seed(seed)
    (train, parts), (val, val_parts) = splits
    depths = recipe.members if recipe.own_depths else 1
    features, labels = torch.cat(parts[-depths:], dim=1), torch.tensor(train.labels)
    widths = [part.shape[1] for part in parts[-depths:]]
    embedder = retrieval.BIEREmbedder(
        widths, embedding_size=recipe.dimensions, members=recipe.members
    )
    if initialise := INITIALISATIONS[recipe.initialisation]:
        initialise(embedder, features)
    base, diversity = LOSSES[recipe.loss], (recipe.diversity, recipe.diversity_weight)
    loss = retrieval.BIERLoss(embedder, base, *diversity, weighting=recipe.weighting)

    def objective(rows: Tensor) -> Tensor:
        if recipe.one_loss and loss.diversity is not None:
            penalty = loss.diversity.of_features(embedder, features[rows])
            return (
                base(embedder.activations(features[rows]), labels[rows])
                + loss.diversity_weight * penalty
            )
        return loss(embedder(features[rows]), labels[rows])

    optimiser = torch.optim.Adam([*embedder.parameters(), *loss.parameters()], 3e-4, fused=True)
    order = ClassBalancedSampler(train, PER_CLASS, steps * BATCH, seed)
    for rows in torch.tensor(list(order)).split(BATCH):
        optimiser.zero_grad()
        objective(rows).backward()
        optimiser.step()
    deploy = embedder.activations if recipe.one_loss else embedder
    return retrieval.evaluate(deploy(torch.cat(val_parts[-depths:], dim=1)), val.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder per class")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    trunk = retrieval.MultiDepthTrunk(
        create_network(args.model, True, num_classes=0).eval(), DEPTHS
    )
    images = [RetrievalImages(args.data, split, size=224) for split in ("train", "val")]
    splits = [(split, features_by_depth(trunk, split)) for split in images]
    print("| Recipe | Recall@1 | MAP@R | Feature correlation |\n|---|---|---|---|")
    for name, recipe in recipes().items():
        runs = [run(recipe, splits, args.steps, seed) for seed in range(args.seeds)]
        recalls = [100 * scores["recall@1"] for scores in runs]
        spread = f" ± {statistics.stdev(recalls):.1f}" if args.seeds > 1 else ""
        precision, correlation = (
            statistics.fmean(scores[key] for scores in runs)
            for key in ("map@r", "feature_correlation")
        )
        recall = f"{statistics.fmean(recalls):.1f}{spread}"
        print(f"| {name} | {recall} | {100 * precision:.1f} | {correlation:.3f} |", flush=True)


if __name__ == "__main__":
    main()
