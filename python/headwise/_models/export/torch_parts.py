"""Definitions that exported PyTorch source may need."""

PARTS = {
    "sinusoids": '''
def sinusoids(like, length, width):
    """Row p holds sin(p * f) and cos(p * f) in turn, for the frequencies f = 10000^(-2i / width)."""
    columns = torch.arange(width, dtype=torch.float64)
    angles = torch.arange(length)[:, None] * 10000 ** (-(columns - columns % 2) / width)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(like)
''',
    "rotate": '''
def rotate(heads):
    """Rotary positions, which pair feature i with feature i + size / 2."""
    table = sinusoids(heads, *heads.shape[-2:])
    sin, cos = table[:, 0::2], table[:, 1::2]
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
''',
    "Attention": '''
class Attention(nn.Module):
    """Called like nn.MultiheadAttention, but with projections of any size."""

    def __init__(
        self, width, heads, key_dim, value_dim, *,
        kv_heads=None, context_width=None, dropout=0.0, bias=True, rope=False,
    ):  # fmt: skip
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads or heads
        self.dropout, self.rope = dropout, rope
        self.query = nn.Linear(width, heads * key_dim, bias)
        self.key = nn.Linear(context_width or width, self.kv_heads * key_dim, bias)
        self.value = nn.Linear(context_width or width, self.kv_heads * value_dim, bias)
        self.output = nn.Linear(heads * value_dim, width, bias)

    def forward(self, query, key, value, key_padding_mask=None, need_weights=False, attn_mask=None):
        q = self.query(query).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k = self.key(key).unflatten(-1, (self.kv_heads, -1)).transpose(1, 2)
        v = self.value(value).unflatten(-1, (self.kv_heads, -1)).transpose(1, 2)
        if self.rope:
            q, k = rotate(q), rotate(k)
        if key_padding_mask is not None:
            attn_mask = key_padding_mask[:, None, None] + (0 if attn_mask is None else attn_mask)
        dropout = self.dropout if self.training else 0.0
        heads = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout, enable_gqa=True)
        return self.output(heads.transpose(1, 2).flatten(2)), None
''',
    "attend": '''
def attend(attention, x, context, padding=None, causal=False, window=None):
    """The masks are floats: with booleans, a query that sees no key can give NaN."""

    def hide(hidden):
        return x.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)

    masks = {} if padding is None else {"key_padding_mask": hide(padding)}
    if causal or window:
        queries, keys = (torch.arange(part.shape[1], device=x.device) for part in (x, context))
        ahead = keys - queries[:, None]
        masks["attn_mask"] = hide((causal & (ahead > 0)) | (ahead.abs() >= (window or torch.inf)))
    return attention(x, context, context, need_weights=False, **masks)[0]
''',
    "Block": '''
class Block(nn.Module):
    """Wired as nn.TransformerEncoderLayer is or, with cross-attention, nn.TransformerDecoderLayer."""

    def __init__(
        self, attention, cross_attention=None, *,
        width, ff_dim, activation, dropout=0.0, causal=False, norm_first=False, epsilon=1e-5,
    ):  # fmt: skip
        super().__init__()
        self.attention, self.cross_attention = attention, cross_attention
        self.causal, self.norm_first = causal, norm_first
        self.feed_forward = nn.Sequential(
            nn.Linear(width, ff_dim), activation, nn.Dropout(dropout), nn.Linear(ff_dim, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width, epsilon) for _ in range(3 if cross_attention else 2))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, memory=None, padding=None, memory_padding=None):
        sublayers = [lambda x: attend(self.attention, x, x, padding, self.causal)]
        if self.cross_attention:
            sublayers.append(lambda x: attend(self.cross_attention, x, memory, memory_padding))
        for sublayer, norm in zip([*sublayers, self.feed_forward], self.norms):
            if self.norm_first:
                x = x + self.dropout(sublayer(norm(x)))
            else:
                x = norm(x + self.dropout(sublayer(x)))
        return x
''',
    "masked_average": """
def masked_average(x, padding):
    count = (~padding).sum(dim=1, keepdim=True).clamp(min=1)
    return x.masked_fill(padding[..., None], 0).sum(dim=1) / count
""",
    "masked_max": """
def masked_max(x, padding):
    largest = x.masked_fill(padding[..., None], -torch.inf).amax(dim=1)
    return largest.masked_fill(padding.all(dim=1, keepdim=True), 0)
""",
}
