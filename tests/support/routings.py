"""Tokens with their routings, and a dense reference that knows all ranks' of them."""

import random
from dataclasses import dataclass

import torch
from helpers import rank, size

from torch_mscc import moe

FP8 = torch.float8_e4m3fn
KINDS = ("even", "skewed", "one expert", "full", "sparse", "empty")


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    ours, theirs = (
        one.detach().cpu().flatten().contiguous().view(torch.uint8) for one in (actual, expected)
    )
    assert torch.equal(ours, theirs), f"{(ours != theirs).sum()} of {len(ours)} bytes differ"


@dataclass
class Routing:
    """`counts` has each rank's number of tokens. `scales` is the shape of one token's."""

    counts: list
    kind: str = "even"
    seed: int = 0
    rank_experts: int = 4
    top_k: int = 2
    hidden: int = 64
    max_tokens: int = 16
    dtype: torch.dtype = torch.bfloat16
    id_dtype: torch.dtype = torch.int64
    scales: tuple | None = None

    def __post_init__(self):
        self.experts = self.rank_experts * size()
        self.inputs = [self._inputs_of(peer) for peer in range(size())]

    def _random(self, *key):
        return torch.Generator().manual_seed(hash((self.seed, *key)) % 2**31)

    def _inputs_of(self, peer):
        generator, shape = self._random(peer), (self.counts[peer], self.top_k)
        uniform = torch.rand(shape, generator=generator)
        ids = {
            "even": uniform * self.experts,
            "skewed": uniform**6 * self.experts,
            "one expert": torch.full(shape, self.seed % self.experts),
            "full": (torch.arange(self.top_k) * self.rank_experts % self.experts).expand(shape),
            "sparse": (uniform * 4 * self.experts).where(uniform < 0.25, -1),
            "empty": torch.full(shape, -1),
        }[self.kind].to(self.id_dtype)
        tokens = torch.randn(shape[0], self.hidden, generator=generator).to(self.dtype)
        inputs = [tokens, ids.contiguous(), torch.rand(shape, generator=generator)]
        if self.scales is not None:
            inputs.append(torch.rand(shape[0], *self.scales, generator=generator))
        return inputs

    def dispatcher(self, device, group=None, **options):
        sizes = (self.experts, self.top_k, self.hidden, self.max_tokens)
        return moe.Dispatcher(*sizes, self.dtype, device, group, **options)

    def on(self, device):
        return [tensor.to(device, copy=True) for tensor in self.inputs[rank()]]

    def is_for(self, sender, receiver):
        ids = self.inputs[sender][1]
        return (ids >= 0) & (ids // self.rank_experts == receiver)

    def expected(self):
        """This rank's tokens, ids, weights and perhaps scales, and then its counts."""
        blocks, counts = [], []
        for sender, (tokens, ids, weights, *scales) in enumerate(self.inputs):
            ours = self.is_for(sender, rank())
            given = [tokens.float(), ids.where(ours, -1), weights.where(ours, 0), *scales]
            counts.append(count := int(ours.any(1).sum()))
            blocks.append([one.new_zeros(self.max_tokens, *one.shape[1:]) for one in given])
            blocks[-1][1].fill_(-1)
            for block, one in zip(blocks[-1], given, strict=True):
                block[:count] = one[ours.any(1)]
        tokens, *rest = map(torch.stack, zip(*blocks, strict=True))
        return tokens.to(self.dtype), *rest, torch.tensor(counts, dtype=torch.int32)

    def check(self, got):
        actual = [got.tokens, got.expert_ids, got.weights, got.scales, got.counts]
        for pair in zip([one for one in actual if one is not None], self.expected(), strict=True):
            assert_same_bits(*pair)

    def _answers(self, sender, receiver, dtype):
        """Their sizes vary so widely that the order of a sum shows in its bits."""
        count, generator = (
            int(self.is_for(sender, receiver).any(1).sum()),
            self._random(sender, receiver),
        )
        values = torch.randn(count, self.hidden, generator=generator)
        return (values * 16.0 ** torch.randint(-2, 3, (count, 1), generator=generator)).to(dtype)

    def results(self, dtype):
        """This rank's. Its empty rows are NaN."""
        results = torch.full((size(), self.max_tokens, self.hidden), torch.nan, dtype=dtype)
        for sender in range(size()):
            answers = self._answers(sender, rank(), dtype)
            results[sender, : len(answers)] = answers
        return results

    def combined(self, dtype):
        total = torch.zeros(self.counts[rank()], self.hidden)
        for receiver in range(size()):
            total[self.is_for(rank(), receiver).any(1)] += self._answers(rank(), receiver, dtype)
        return total.to(dtype)


def random_routing(seed, hidden=(1, 3, 8, 100, 520, 2880, 7168), **given):
    choose = random.Random(seed)
    width = choose.choice(hidden)
    sizes = (1, 5, 32, 33, 130, 1100, 4200)
    most = choose.choice([n for n in sizes if n * width * size() <= 1 << 19 or n == 1])
    kind, dtype = (
        KINDS[seed % len(KINDS)],
        choose.choice([*[torch.bfloat16] * 2, torch.float16, torch.float32, FP8]),
    )
    options = {
        "counts": [choose.choice([0, most, most, choose.randint(0, most)]) for _ in range(size())],
        "kind": kind,
        "rank_experts": choose.choice([1, 3, 32]),
        "top_k": size() if kind == "full" else choose.choice([1, 2, 8, 11]),
        "dtype": dtype,
        "id_dtype": choose.choice([torch.int32, torch.int64]),
        "scales": choose.choice([(), (1,), (56,), (3, 5)]) if dtype == FP8 else None,
    }
    return Routing(seed=seed, hidden=width, max_tokens=most, **options | given)
