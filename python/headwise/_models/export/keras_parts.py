"""Definitions that exported Keras source may need."""

PARTS = {
    "sinusoids": '''
def sinusoids(length, width):
    """Row p holds sin(p * f) and cos(p * f) in turn, for the frequencies f = 10000^(-2i / width)."""
    columns = np.arange(width)
    turns = 10000 ** (-(columns - columns % 2) / width) / (2 * np.pi)
    # In two parts, the first of which multiplies exactly: float32 alone loses late positions' angles.
    coarse = np.round(turns * 1024) / 1024
    positions = ops.arange(length, dtype="float32")[:, None]
    coarse, fine, phase = (
        ops.convert_to_tensor(part, "float32") for part in (coarse, turns - coarse, columns % 2 / 4)
    )
    return ops.sin(2 * np.pi * (ops.mod(positions * coarse, 1.0) + positions * fine + phase))
''',
    "Positions": '''
@keras.saving.register_keras_serializable()
class Positions(layers.Layer):
    """Adds sinusoidal positions or, given `max_length`, learned ones."""

    def __init__(self, max_length=None, **kwargs):
        super().__init__(**kwargs)
        self.max_length = max_length

    def build(self, shape):
        if self.max_length:
            self.table = self.add_weight(shape=(self.max_length, shape[-1]), name="table")

    def call(self, x):
        length = ops.shape(x)[1]
        return x + (self.table[:length] if self.max_length else sinusoids(length, x.shape[-1]))

    def compute_output_shape(self, shape):
        return shape
''',
    "rotate": '''
def rotate(heads):
    """Rotary positions on [batch, length, heads, size], which pair feature i with i + size / 2."""
    table = sinusoids(ops.shape(heads)[1], heads.shape[-1])[:, None]
    sin, cos = table[..., 0::2], table[..., 1::2]
    first, second = ops.split(heads, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
''',
    "Attention": '''
@keras.saving.register_keras_serializable()
class Attention(layers.Layer):
    """Called like layers.MultiHeadAttention, and adds grouped heads and rotary positions."""

    def __init__(
        self, num_heads, key_dim, value_dim=None, kv_heads=None,
        dropout=0.0, use_bias=True, rope=False, **kwargs,
    ):  # fmt: skip
        super().__init__(**kwargs)
        self.heads, self.kv_heads = num_heads, kv_heads or num_heads
        self.key_dim, self.value_dim = key_dim, value_dim or key_dim
        self.use_bias, self.rope = use_bias, rope
        self.softmax, self.dropout = layers.Softmax(), layers.Dropout(dropout)

    def build(self, x_shape, context_shape):
        def projection(equation, input_shape, *sizes):
            bias_axes = equation.partition("->bt")[2] if self.use_bias else None
            layer = layers.EinsumDense(equation, (None, *sizes), bias_axes=bias_axes)
            layer.build(input_shape)
            return layer

        self.query = projection("btw,whd->bthd", x_shape, self.heads, self.key_dim)
        self.key = projection("btw,whd->bthd", context_shape, self.kv_heads, self.key_dim)
        self.value = projection("btw,whd->bthd", context_shape, self.kv_heads, self.value_dim)
        heads_shape = (None, None, self.heads, self.value_dim)
        self.merge = projection("bthd,hdw->btw", heads_shape, x_shape[-1])

    def call(self, x, context, attention_mask=None, return_attention_scores=False, training=None):
        q, k, v = self.query(x), self.key(context), self.value(context)
        if self.rope:
            q, k = rotate(q), rotate(k)
        k, v = (ops.repeat(part, self.heads // self.kv_heads, axis=2) for part in (k, v))
        scores = ops.einsum("bqhd,bkhd->bhqk", q, k) * self.key_dim**-0.5
        mask = None if attention_mask is None else attention_mask[:, None]
        weights = self.softmax(scores, mask=mask)
        x = self.merge(ops.einsum("bhqk,bkhd->bqhd", self.dropout(weights, training=training), v))
        return (x, weights) if return_attention_scores else x
''',
    "Visible": '''
@keras.saving.register_keras_serializable()
class Visible(layers.Layer):
    """The mask [batch, queries, keys], which is true where a query sees a key."""

    def __init__(self, causal=False, window=None, **kwargs):
        super().__init__(**kwargs)
        self.causal, self.window = causal, window or 2**30

    def call(self, x, context, padding=None):
        ahead = ops.arange(ops.shape(context)[1]) - ops.arange(ops.shape(x)[1])[:, None]
        visible = ((ahead > -self.window) & (ahead < (1 if self.causal else self.window)))[None]
        return visible if padding is None else visible & ~padding[:, None]

    def compute_output_spec(self, x, context, padding=None):
        return keras.KerasTensor((None, x.shape[1], context.shape[1]), dtype="bool")
''',
    "attend": """
def attend(attention, x, context, padding=None, causal=False, window=None):
    if padding is None and not causal and window is None:
        return attention(x, context)
    mask = Visible(causal, window)(x, context, padding)
    # Only the path that returns the scores gives zeros for a query that sees no key.
    return attention(x, context, attention_mask=mask, return_attention_scores=True)[0]
""",
    "block": '''
def block(
    x, attention, memory=None, cross_attention=None, *, name, ff_dim, activation,
    dropout=0.0, causal=False, norm_first=False, epsilon=1e-5, padding=None, memory_padding=None,
):  # fmt: skip
    """A transformer's encoder block or, with a memory, its decoder block."""

    def feed_forward(x):
        inner = layers.Dense(ff_dim, activation, name=f"{name}_dense_1")(x)
        return layers.Dense(x.shape[-1], name=f"{name}_dense_2")(layers.Dropout(dropout)(inner))

    sublayers = [lambda x: attend(attention, x, x, padding, causal)]
    if cross_attention is not None:
        sublayers.append(lambda x: attend(cross_attention, x, memory, memory_padding))
    for number, sublayer in enumerate([*sublayers, feed_forward], 1):
        norm = layers.LayerNormalization(epsilon=epsilon, name=f"{name}_norm_{number}")
        if norm_first:
            x = x + layers.Dropout(dropout)(sublayer(norm(x)))
        else:
            x = norm(x + layers.Dropout(dropout)(sublayer(x)))
    return x
''',
    "masked_average": """
def masked_average(x, padding):
    present = ops.cast(ops.logical_not(padding), x.dtype)[..., None]
    return ops.sum(x * present, axis=1) / ops.maximum(ops.sum(present, axis=1), 1.0)
""",
    "masked_max": """
def masked_max(x, padding):
    largest = ops.max(ops.where(padding[..., None], -np.inf, x), axis=1)
    return ops.where(ops.all(padding, axis=1, keepdims=True), 0.0, largest)
""",
}
