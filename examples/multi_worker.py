"""Trains across machines, and resumes from the last checkpoint after a failure.

Start it on every machine, with `TF_CONFIG` set and a folder that all of them share:

    export TF_CONFIG='{"cluster": {"worker": ["a:2222", "b:2222"]},
                       "task": {"type": "worker", "index": 0}}'
    python multi_worker.py FOLDER

If a worker fails, stop the others and start them all again. Keras 3.16's `fit` fails under
`MultiWorkerMirroredStrategy`, so this loops over `strategy.run`.
"""

import argparse
from pathlib import Path

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_fused as kf

BATCH = 64  # over all replicas
SAVE_EVERY = 10


def build_model() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            kf.FusedConvBNReLUBlock(16, synchronized=True),
            kf.ShuffleChannel(4),
            kf.FusedConvBNReLUBlock([8, 32], [3, 1], 2, shortcut=True, synchronized=True),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(64),
            kf.SwiGLU(),
            keras.layers.Dense(32),
            kf.RReLU(),
            keras.layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss)
    model.optimizer.build(model.trainable_variables)
    return model


def batches(context: tf.distribute.InputContext, skip: int) -> tf.data.Dataset:
    """Returns this worker's batches in a fixed order, so that a resumed run sees the same ones."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((images, digits.target))
    data = data.shard(context.num_input_pipelines, context.input_pipeline_id).repeat()
    data = data.shuffle(1024, seed=0).batch(context.get_per_replica_batch_size(BATCH))
    return data.skip(skip * context.num_replicas_in_sync // context.num_input_pipelines)


def main(folder: Path, steps: int) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    is_chief = not strategy.cluster_resolver.task_id
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = build_model()
    # `variables` also holds RReLU's seed, which a weights file omits.
    state = [each.value for each in (*model.variables, *model.optimizer.variables)]
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(state=state), folder, max_to_keep=2)
    manager.restore_or_initialize()
    done = int(model.optimizer.iterations.numpy())
    print(f"starting after step {done}", flush=True)
    data = iter(strategy.distribute_datasets_from_function(lambda context: batches(context, done)))

    @tf.function
    def train_step() -> None:
        strategy.run(model.train_step, (next(data),))

    for step in range(done + 1, steps + 1):
        train_step()
        if step % SAVE_EVERY == 0:
            if is_chief:
                manager.save(step)
            print(f"step {step}: loss {float(model.get_metrics_result()['loss']):.4f}", flush=True)
    if is_chief:
        model.save_weights(folder / "final.weights.h5")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where checkpoints and the final weights go")
    parser.add_argument("--steps", type=int, default=200)
    main(**vars(parser.parse_args()))
