"""The KV cache for a CPU, whose time goes on reading it. No padding is read, and no key is copied or stored twice."""

import warnings
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from device import Device
from inference.kv_cache import KVCache, Store
from model import Attend, GPTConfig, Layer, can_see

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class PooledCache(KVCache):
    """Each token takes the pool's next slot, and a sequence is a list of slots.

    No slot is ever freed. A step takes one for each sequence, so the pool lasts as long as a KVCache would."""

    def __init__(self, config: GPTConfig, device: Device, rows: int, length: int) -> None:
        shape = (config.n_layer, config.n_kv_head, rows * length, config.head_size)
        self.keys, self.values = torch.empty(shape), torch.empty(shape)  # float32, the only type of sampled_addmm
        self.slots, self.used = torch.zeros(rows, length, dtype=torch.int64), 0
        key_heads = torch.arange(config.n_head) // (config.n_head // config.n_kv_head)
        self.head_starts = key_heads * rows * length  # for each query head, in a layer's flattened keys

    def clear(self) -> None:
        self.used = 0

    def storing(self, rows: Tensor, sequences: Tensor, positions: Tensor) -> Store:
        new = slice(self.used, self.used + int(rows.max()) + 1)
        self.slots[sequences, positions], self.used = new.start + rows, new.stop

        def store(k: Tensor, v: Tensor, number: int) -> None:
            self.keys[number, :, new], self.values[number, :, new] = (x.flatten(0, 1).transpose(0, 1) for x in (k, v))

        return store

    def move(self, to: Tensor, source: Tensor, length: int) -> None:
        self.slots[to, :length] = self.slots[source, :length]

    def attention(self, positions: Tensor, length: int) -> Attend:
        """For one new token a sequence. A query is one head of a sequence; a pair is a query and a key it sees.

        sampled_addmm takes the product of each listed pair, and embedding_bag sums each query's weighted values."""
        sequences, head_size = torch.arange(len(positions)), self.keys.size(3)
        store = self.storing(sequences, sequences, positions[:, 0])
        # (queries, length): the keys that each query might see
        key_table = (self.slots[sequences, None, :length] + self.head_starts[:, None]).flatten(0, 1)

        @cache
        def pairs_within(window: int | None) -> tuple[Tensor, Tensor, Tensor]:
            visible = can_see(positions, torch.arange(length), window).repeat_interleave(len(self.head_starts), dim=0)
            in_table = visible.flatten().nonzero()[:, 0]  # (pairs,)
            first_pairs, in_pool = F.pad(visible.sum(1).cumsum(0), (1, 0)), key_table.take(in_table)
            size, zeros = (len(visible), self.keys[0].numel() // head_size), torch.zeros(len(in_pool))
            pairs = torch.sparse_csr_tensor(first_pairs, in_pool, zeros, size, check_invariants=False)
            return pairs, in_table, torch.full(visible.shape, -torch.inf)  # the scores are padded, as key_table is

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer) -> Tensor:
            store(k, v, layer.number)
            pairs, in_table, scores = pairs_within(layer.window)
            keys, values = self.keys[layer.number].flatten(0, 1), self.values[layer.number].flatten(0, 1)
            products = torch.sparse.sampled_addmm(pairs, q.float().flatten(0, 2), keys.T, alpha=head_size**-0.5)
            probs = scores.put_(in_table, products.values()).softmax(dim=1).take(in_table)
            in_pool, first_pairs = pairs.col_indices(), pairs.crow_indices()[:-1]
            return F.embedding_bag(in_pool, values, first_pairs, mode="sum", per_sample_weights=probs).view_as(q)

        return attend
