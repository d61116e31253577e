"""Decoding one token with a model of Llama-8B's shape: blocks compiled, from a CUDA graph."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import thinly
from thinly._timer import Timer
from thinly.bench.cases import SUBJECT, Amount, Case
from thinly.bench.checks import check_alike

_BLOCKS, _WIDTH, _HIDDEN, _VOCABULARY = 32, 4096, 14336, 128256
_HEADS, _CACHED_HEADS, _HEAD_WIDTH, _CACHED_TOKENS = 32, 8, 128, 512


class _Block(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        cached = _CACHED_HEADS * _HEAD_WIDTH
        self.before_attention, self.before_mlp = nn.RMSNorm(_WIDTH), nn.RMSNorm(_WIDTH)
        self.q, self.o = (nn.Linear(_WIDTH, _WIDTH, False) for _ in range(2))
        self.k, self.v = (nn.Linear(_WIDTH, cached, False) for _ in range(2))
        self.gate, self.up = (nn.Linear(_WIDTH, _HIDDEN, False) for _ in range(2))
        self.down = nn.Linear(_HIDDEN, _WIDTH, False)
        for name in ("keys", "values"):
            cache = torch.randn(1, _CACHED_HEADS, _CACHED_TOKENS, _HEAD_WIDTH)
            self.register_buffer(name, cache, persistent=False)

    def forward(self, x: Tensor, position: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        def heads(y: Tensor) -> Tensor:
            return y.view(1, -1, 1, _HEAD_WIDTH)

        def rotated(y: Tensor) -> Tensor:
            first, second = heads(y).chunk(2, -1)
            cos, sin = angles
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        normed = self.before_attention(x)
        q, k, v = self.q(normed), self.k(normed), self.v(normed)
        self.keys.index_copy_(2, position, rotated(k))
        self.values.index_copy_(2, position, heads(v))
        # The queries that share a cached head attend together, so the cache is read once.
        queries = rotated(q).view(1, _CACHED_HEADS, _HEADS // _CACHED_HEADS, _HEAD_WIDTH)
        attended = F.scaled_dot_product_attention(queries, self.keys, self.values, visible)
        x = x + self.o(attended.reshape(1, _WIDTH))
        normed = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class _Model(nn.Module):
    def __init__(self, blocks: list[_Block], ends: nn.ModuleList) -> None:
        super().__init__()
        self.blocks, self.ends = nn.ModuleList(blocks), ends

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        embedding, norm, head = self.ends
        x = embedding(token)
        turns = position * 5e5 ** -torch.linspace(0, 1, _HEAD_WIDTH // 2, device=x.device)
        angles = torch.stack([turns.cos(), turns.sin()]).to(x.dtype)
        visible = (torch.arange(_CACHED_TOKENS, device=x.device) <= position)[None]
        for block in self.blocks:
            x = block(x, position, angles, visible)
        return head(norm(x))


@torch.no_grad()
def run(timer: Timer) -> Iterator[Case | Amount]:
    with timer.device:
        dense = [_Block().bfloat16() for _ in range(_BLOCKS)]
        parts = [nn.Embedding(_VOCABULARY, _WIDTH), nn.RMSNorm(_WIDTH)]
        ends = nn.ModuleList([*parts, nn.Linear(_WIDTH, _VOCABULARY, False)]).bfloat16()
        token, position = torch.tensor([7]), torch.tensor([_CACHED_TOKENS - 1])
    before = torch.cuda.memory_allocated()
    sparse = [copy.deepcopy(block) for block in dense]
    for block in sparse:
        thinly.prune(block, thinly.NM(2, 4))
    _Model(sparse, ends)(token, position)
    others = sum(t.nbytes for block in dense for t in block.buffers())
    dense_bytes = sum(t.nbytes for block in dense for t in block.parameters())
    on_card = (torch.cuda.memory_allocated() - before - others) / dense_bytes
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "block.safetensors")
        thinly.save(sparse[0], file)
        on_disk = file.stat().st_size * _BLOCKS / dense_bytes

    twin = copy.deepcopy(sparse[0])
    thinly.densify(twin)
    for block in (*dense, *sparse):
        block.compile(fullgraph=True)
    ours, theirs = (_Model([block], ends)(token, position) for block in (sparse[0], twin))
    check_alike(SUBJECT, [ours], [theirs], 0.02)

    models = {"dense": _Model(dense, ends), SUBJECT: _Model(sparse, ends)}
    times = timer.measure(
        {name: lambda _, m=model: m(token, position).argmax() for name, model in models.items()}
    )
    yield Case("Llama-8B, 2:4, batch 1", times, floor=1.15, target=1.4)
    yield Amount("bytes on the card, over dense", 100 * on_card, "%", limit=57)
    yield Amount("bytes on disk, over dense", 100 * on_disk, "%", limit=57)
