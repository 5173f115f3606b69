"""Training on batches from an iterator."""

import dataclasses
import itertools
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from toys import Interruption, make_interrupting_callback, record_trained_rounds

from jaximpute.errors import OptionError, TrainingError
from jaximpute.training import feeds
from jaximpute.training.loop import Plan, train, train_many

PLAN = Plan(12, 4, rounds=3)


def update_checksum(checksum, batch):
    return (31 * checksum + batch @ np.arange(1, 5)) % 10_007


@dataclasses.dataclass(frozen=True)
class ChecksumTask:
    """Hashes every example of every batch, in order. Its score never improves."""

    def init(self, key, data):
        return jnp.zeros_like(data)

    def sample(self, key, data):
        return data

    def update(self, state, batch, key, axis_name=None):
        return update_checksum(state, batch), jnp.zeros(())

    def evaluate(self, state, validation):
        return 1.0


def generate_batches():
    """Yield four consecutive integers at a time, always in the same buffer."""
    buffer = np.arange(4)
    while True:
        yield buffer
        buffer += 4


def make_grain_dataset():
    grain = pytest.importorskip("grain")
    return grain.MapDataset.range(1000).batch(4).to_iter_dataset(grain.ReadOptions(num_threads=0))


def make_grain_loader():
    grain = pytest.importorskip("grain")
    return grain.DataLoader(
        data_source=grain.sources.RangeDataSource(0, 1000, 1),
        sampler=grain.samplers.IndexSampler(1000, num_epochs=1),
        operations=[grain.transforms.Batch(4)],
    )


def compute_checksum(step_count):
    checksum = 0
    for batch in itertools.islice(generate_batches(), step_count):
        checksum = update_checksum(checksum, batch)
    return checksum


def train_until_interrupted(batches, checkpoint_root, step):
    callback = make_interrupting_callback(step)
    with pytest.raises(Interruption):
        train(ChecksumTask(), batches, None, PLAN, checkpoints=checkpoint_root, callback=callback)


@pytest.mark.parametrize("max_chunk_bytes", [1, 250, 2**25])
def test_train_many_consumes_each_batch_once_in_order(max_chunk_bytes, monkeypatch):
    monkeypatch.setattr(feeds, "_MAX_CHUNK_BYTES", max_chunk_bytes)
    batches = generate_batches()
    results = train_many(ChecksumTask(), batches, None, Plan(12, 4, rounds=2), seeds=[0, 1])
    assert [result.state for result in results] == [compute_checksum(12)] * 2
    assert next(batches)[0] == 48


def test_train_prefetches_bounded_batch_count_in_background(monkeypatch):
    monkeypatch.setattr(feeds, "_MAX_CHUNK_BYTES", 64)
    reader_threads = []

    def generate_and_record_thread():
        for batch in generate_batches():
            reader_threads.append(threading.current_thread())
            yield batch

    result = train(ChecksumTask(), generate_and_record_thread(), 0, Plan(100, 4, patience=1))
    assert result.steps[-1] == 20
    assert len(reader_threads) == 24
    assert threading.current_thread() not in reader_threads[1:]


@pytest.mark.parametrize("make_batches", [generate_batches, make_grain_dataset, make_grain_loader])
def test_train_on_iterator_resumes_exactly(make_batches, tmp_path):
    train_until_interrupted(make_batches(), tmp_path, step=4)
    entries = []
    resumed = train(
        ChecksumTask(), make_batches(), None, PLAN, checkpoints=tmp_path, callback=entries.append
    )
    assert [entry["step"] for entry in entries] == [8, 12]
    assert resumed.state == compute_checksum(12)


def test_train_restores_stateful_iterator_without_replay(tmp_path):
    batch_indices = []

    def record_index(batch):
        batch_indices.append(batch[0] // 4)
        return batch

    dataset = make_grain_dataset().map(record_index)
    train_until_interrupted(dataset, tmp_path, step=8)
    batch_indices.clear()
    train(ChecksumTask(), dataset, None, PLAN, checkpoints=tmp_path)
    assert batch_indices == [0, 8, 9, 10, 11]


def test_train_does_not_resume_checkpoint_of_other_iterator(tmp_path):
    for offset in (0, 1):
        batches = (batch + offset for batch in generate_batches())
        steps = record_trained_rounds(ChecksumTask(), batches, None, PLAN, checkpoints=tmp_path)
        assert steps == [4, 8, 12]


@pytest.mark.parametrize(
    ("batches", "error_type", "message"),
    [
        ([np.arange(4)] * 3, TrainingError, "ended after 3 batches"),
        ([np.arange(4), np.arange(3)], OptionError, r"batch_size=4, but batch 1 is int64\[3\]"),
        (
            [np.arange(4), np.zeros((4, 2))],
            OptionError,
            r"like the first, but batch 1 is float64\[4, 2\]",
        ),
        ([np.array(list("abcd"))], OptionError, "numeric arrays"),
    ],
)
def test_train_rejects_invalid_iterator(batches, error_type, message):
    with pytest.raises(error_type, match=message):
        train(ChecksumTask(), iter(batches), None, PLAN)
