"""Attention over a KV cache that is spread across Dask workers. Needs the `distributed` extra.

The shards stay on the workers. A step sends only the queries, and gets back one output and one
log-sum-exp from each shard.
"""

from typing import Any

import numpy as np
from distributed import Client, LocalCluster
from numpy.typing import NDArray

import pysoftmax as ps

Array = NDArray[Any]


def attend_to_shard(q: Array, k: Array, v: Array, q_offset: int) -> tuple[Array, Array]:
    return ps.attention(q, k, v, causal=True, q_offset=q_offset, return_lse=True)


class ShardedCache:
    def __init__(self, client: Client) -> None:
        self.client, self.workers = client, sorted(client.nthreads())
        self.shards: list[tuple[int, str, Any, Any]] = []
        self.length = 0

    def append(self, k: Array, v: Array) -> None:
        """Put more keys and values, (..., Hkv, S, D), on the next worker in turn."""
        worker = self.workers[len(self.shards) % len(self.workers)]
        stored_k, stored_v = self.client.scatter([k, v], workers=[worker], hash=False)
        self.shards.append((self.length, worker, stored_k, stored_v))
        self.length += k.shape[-2]

    def attend(self, q: Array) -> Array:
        """Causal attention for the newest tokens' queries."""
        position = self.length - q.shape[-2]
        parts = [
            self.client.submit(
                attend_to_shard, q, k, v, position - start, workers=[worker], pure=False
            )
            for start, worker, k, v in self.shards
        ]
        outputs, lses = zip(*self.client.gather(parts), strict=True)
        return ps.merge_attention(outputs, lses)[0]


def local_cluster() -> LocalCluster:
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    q = rng.standard_normal((8, 4, 64), np.float32)
    k, v = rng.standard_normal((2, 2, 8192, 64), np.float32)
    with local_cluster() as cluster, Client(cluster) as client:
        cache = ShardedCache(client)
        for shard in zip(np.split(k, 4, axis=1), np.split(v, 4, axis=1), strict=True):
            cache.append(*shard)
        difference = abs(cache.attend(q) - ps.attention(q, k, v, causal=True)).max()
    print(f"4 shards on 2 workers differ from one call by at most {difference:.1e}")
