"""One pass over a dataset, to train or to evaluate, in any kind of Session."""

from typing import Dict, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from tqdm import tqdm

from examples.mac.data import Batch, Dataset
from examples.mac.model import Model


class Score(NamedTuple):
    """Means over a dataset."""

    accuracy: float
    loss: float

    def __str__(self) -> str:
        return f"accuracy {self.accuracy:.4f} loss {self.loss:.6f}"


def feed(model: Model, batch: Batch) -> Dict[tf.Tensor, np.ndarray]:
    """Returns the feed_dict that gives `batch` to `model`."""
    return {getattr(model, name): array for name, array in batch._asdict().items()}


def train_epoch(
    session: tf.Session, model: Model, dataset: Dataset, batch_size: int, seed: Sequence[int]
) -> None:
    """Takes one training step on each batch, in the order that `seed` gives."""
    batches = dataset.batches(batch_size, seed)
    with tqdm(batches, "training", dataset.batch_count(batch_size), leave=False) as progress:
        for batch in progress:
            _, loss = session.run([model.train_op, model.loss], feed(model, batch))
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)


def evaluate(session: tf.Session, model: Model, dataset: Dataset, batch_size: int) -> Score:
    """Scores the weights that `session` reads."""
    totals = np.zeros(2)
    batches = dataset.batches(batch_size)
    for batch in tqdm(batches, "evaluating", dataset.batch_count(batch_size), leave=False):
        means = session.run([model.accuracy, model.loss], feed(model, batch))
        totals += len(batch.answers) * np.array(means, np.float64)
    return Score(*totals / len(dataset))
