"""Train a Keras model through Headwise, on padded sequences."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np

import headwise.keras

tokens = keras.Input((12,), dtype="int32")
embedded = keras.layers.Embedding(10, 32, mask_zero=True)(tokens)
attended = headwise.keras.MultiHeadAttention(num_heads=4, key_dim=8, dropout=0.1)(embedded, embedded)  # The switch.
model = keras.Model(tokens, keras.layers.Dense(1, "sigmoid")(keras.layers.GlobalAveragePooling1D()(attended)))
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])

random = np.random.default_rng(0)
x = random.integers(1, 10, (512, 12)) * (np.arange(12) < random.integers(3, 13, (512, 1)))
model.fit(x, (x == 7).any(1), epochs=3, verbose=2)
print("Kernel calls:", headwise.call_counts())
