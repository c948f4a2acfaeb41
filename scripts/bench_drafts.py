"""Measures what speculative decoding and batching gain on Granite, a small MoE, with 100 MB of expert cache.

python scripts/bench_drafts.py [ROUNDS] [DRAFT_MODEL]

Runs with and without drafts alternate. By default the drafts are n-grams, and a batch of eight prompts is also compared
with the same prompts run one by one. With a draft model, the drive is slowed to 0.5 GB/s, so that a token takes over a
second, as it does with K3.
"""

import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from throttle import throttled

import mlx_kimi
from mlx_kimi.memplan.machine import processor_name

CODE = """def load(path):
    with open(path) as f:
        data = json.load(f)
    return [row["name"] for row in data if row["active"]]"""
NOTICE = "Tickets are refunded in full if they are returned to the box office at least seven days before the concert."
PROMPTS = {
    "repeating": "Repeat this sentence three times: The river runs past the old mill and down to the sea.",
    "code editing": f"Rename the variable data to rows. Reply with the code only.\n\n```python\n{CODE}\n```",
    "quoting": f"The hall opens at six. {NOTICE} Children go free.\n\nQuote the sentence about refunds exactly.",
    "open chat": "Why do people enjoy walking in the mountains?",
    "near misses": "The first box on the top shelf holds nails. The second box on the top shelf holds pins. "
    "Write one such sentence about the second box on the bottom shelf, which holds glue.",
}
TOPICS = ["the sea", "prime numbers", "baking bread", "the Moon", "jazz", "volcanoes", "chess", "honey bees"]

model, tokenizer = mlx_kimi.load(
    "ibm-granite/granite-3.1-1b-a400m-instruct", expert_cache="100MB", dtype="float32", context=512, io="direct"
)


class Run(NamedTuple):
    tokens: list[int]
    tokens_per_second: float
    bytes_read: int  # expert bytes read for both the prompt and the reply


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]


def run(text: str, max_tokens: int, **options: Any) -> Run:
    """Generates one reply, starting with an empty prefix cache."""
    model.prefix_cache.clear()
    before = model.stats
    steps = list(mlx_kimi.stream_generate(model, tokenizer, chat(text), max_tokens, **options))
    return Run([step.token for step in steps], steps[-1].generation_tps, (model.stats - before).bytes_read)


def compare_drafts(rounds: int, **draft_options: Any) -> None:
    """Prints each prompt's speed and bytes read with drafts, as multiples of those without drafts."""
    for name, text in PROMPTS.items():
        pairs = [(run(text, 48, draft="off"), run(text, 48, **draft_options)) for _ in range(rounds)]
        speeds = [drafted.tokens_per_second / plain.tokens_per_second for plain, drafted in pairs]
        reads = [drafted.bytes_read / plain.bytes_read for plain, drafted in pairs]
        same_tokens = all(plain.tokens == drafted.tokens for plain, drafted in pairs)
        print(
            f"{name}: {len(pairs[0][0].tokens)} tokens, same tokens with drafts: {same_tokens}, "
            f"speed × {statistics.median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f}), "
            f"bytes read × {min(reads):.2f} to {max(reads):.2f}",
            flush=True,
        )


def compare_batch() -> None:
    """Prints the bytes read and the speed of one batch, against those of the same prompts run one by one."""
    prompts = [f"Tell me about {topic}." for topic in TOPICS]
    alone = [run(prompt, 24) for prompt in prompts]
    model.prefix_cache.clear()
    before = model.stats
    batched: list[list[mlx_kimi.Step]] = [[] for _ in prompts]
    for i, step in mlx_kimi.stream_batch(model, tokenizer, [chat(prompt) for prompt in prompts], 24):
        batched[i].append(step)
    batch_bytes = (model.stats - before).bytes_read
    alone_bytes = sum(reply.bytes_read for reply in alone)
    tokens = sum(map(len, batched))
    same_tokens = [[step.token for step in steps] for steps in batched] == [reply.tokens for reply in alone]
    print(
        f"a batch of eight against one by one: same tokens: {same_tokens}, "
        f"{batch_bytes / tokens / 1e6:.0f} MB read per token against {alone_bytes / tokens / 1e6:.0f}, "
        f"{sum(steps[-1].generation_tps for steps in batched):.1f} tok/s "
        f"against {statistics.mean(reply.tokens_per_second for reply in alone):.1f}"
    )


print(processor_name())
rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 3
if len(sys.argv) > 2:
    with throttled({Path("/"): 500e6}):
        compare_drafts(rounds, draft_model=sys.argv[2])
else:
    compare_drafts(rounds, draft="ngram")
    compare_batch()
