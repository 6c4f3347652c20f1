"""Fitting a ``TimmEmbedder``'s embedder to the training images, before or after training."""

import torch
from mmengine.dist import broadcast, broadcast_object_list
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ensemble_plugins.app.engine.data.sampling import class_sample
from ensemble_plugins.app.jobs.retrieval.model import INITIALISATIONS
from ensemble_plugins.core.modes import evaluating
from ensemble_plugins.retrieval import whiten

_IMAGES_TO_WHITEN = 8192


@HOOKS.register_module()
class StartEmbedderHook(Hook):
    """Starts the embedder from the training images' features, but for weights that were loaded."""

    def before_train(self, runner: Runner) -> None:
        model = runner.plain_model
        dataset, weights = runner.train_dataloader.dataset, model.embedder.weights
        loaded = model.loaded_weights()
        broadcast_object_list(loaded)  # DDP has replaced the other ranks' weights
        is_started = all(loaded) or not model.trains_embedder
        initialise = None if is_started else INITIALISATIONS[model.initialisation]
        if not initialise and dataset.cache is None:
            return
        with runner.optim_wrapper.optim_context(model.eval()):  # in the precision of training
            features = model.look_at(dataset)
        if initialise:
            before = [weight.detach().clone() for weight in weights]
            initialise(model.embedder, features)
            for weight, earlier, keep in zip(weights, before, loaded, strict=True):
                if keep:
                    weight.data.copy_(earlier)
                broadcast(weight.data)


@HOOKS.register_module()
class WhitenEmbedderHook(Hook):
    """Fits an embedder that does not train, whenever the trunk is to be scored or stored."""

    priority = "LOW"  # after the moving average has taken the weights' place

    def after_train(self, runner: Runner) -> None:
        model, dataset = runner.plain_model, runner.train_dataloader.dataset
        rows = class_sample(dataset.labels, _IMAGES_TO_WHITEN)
        with evaluating(model), runner.optim_wrapper.optim_context(model):
            features = model.features_of(dataset, rows)
        whiten(model.embedder, features, torch.tensor([dataset.labels[row] for row in rows]))
        for weight in model.embedder.weights:
            broadcast(weight.data)

    before_val_epoch = after_train
