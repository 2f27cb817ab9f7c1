"""A small model and its data for the Lightning tests. `PACKAGE` names the copy of Lightning to use."""

import hashlib
import importlib
import os
import random

import torch
from torch.utils.data import DataLoader, TensorDataset

pl = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))
BATCHES = 4  # in an epoch, on each rank
VALIDATION_LOSSES = [3.0, 1.0, 2.0, 4.0, 5.0, 6.0]  # by epoch, so that the second epoch's checkpoint is the best


class Settings:
    """A hyperparameter that torch loads only without `weights_only`."""


class Net(pl.LightningModule):
    def __init__(self, settings=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.lr, self.trained = 0.05, []
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 2))

    def training_step(self, batch, _):
        self.trained.append(self.global_step)
        loss = (self.layers(batch[0] + random.random()) - batch[0][:, :2]).square().mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, *_):
        self.log("val_loss", VALIDATION_LOSSES[self.current_epoch], sync_dist=True)

    def test_step(self, *_):
        self.log("test_loss", 0.5, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), "interval": "step"}]


def loader(shuffle=True, **options):
    rows = 2 * BATCHES * int(os.environ.get("RANKS") or os.environ.get("WORLD_SIZE", "1"))
    return DataLoader(TensorDataset(torch.arange(rows * 4.0).reshape(rows, 4).sin()), 2, shuffle=shuffle, **options)


def digest(model):
    weights = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return hashlib.sha256(repr([each.tolist() for each in weights]).encode()).hexdigest()[:12]
