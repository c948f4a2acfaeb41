"""Granite with 100 MB of expert cache: drafts against plain decoding, in turn, and a batch against one by one.

python scripts/bench_drafts.py [ROUNDS] [DRAFT_MODEL]

With a draft model the drive is slowed to 0.5 GB/s, so that a token takes over a second, as K3's does.
"""

import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from throttle import throttled

import mlx_kimi
from mlx_kimi.memplan.machine import processor_name

CODE = """def load(path):
    with open(path) as f:
        data = json.load(f)
    return [row["name"] for row in data if row["active"]]"""
NOTICE = "Tickets are refunded in full if they are returned to the box office at least seven days before the concert."
WORK = {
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


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]


def run(text: str, count: int, **options: Any) -> tuple[Any, ...]:
    """Tokens, their rate, and the bytes read for prompt and reply."""
    model.prefix_cache.clear()
    before, steps = model.stats, list(mlx_kimi.stream_generate(model, tokenizer, chat(text), count, **options))
    return [step.token for step in steps], steps[-1].generation_tps, (model.stats - before).bytes_read


print(processor_name())
rounds, drafter = (
    int(sys.argv[1]) if sys.argv[1:] else 3,
    {"draft_model": sys.argv[2]} if sys.argv[2:] else {"draft": "ngram"},
)
slowly = ExitStack()
if sys.argv[2:]:
    slowly.enter_context(throttled({Path("/"): 500e6}))
for name, text in WORK.items():
    pairs = [(run(text, 48, draft="off"), run(text, 48, **drafter)) for _ in range(rounds)]
    speeds, sizes = ([drafted[i] / plain[i] for plain, drafted in pairs] for i in (1, 2))
    print(
        f"{name}: {len(pairs[0][0][0])} tokens, the same: {all(a[0] == b[0] for a, b in pairs)}, "
        f"speed {statistics.median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f}), "
        f"bytes {min(sizes):.2f} to {max(sizes):.2f}",
        flush=True,
    )
if not sys.argv[2:]:
    alone = [run(f"Tell me about {topic}.", 24) for topic in TOPICS]
    model.prefix_cache.clear()
    before, together = model.stats, list[list[Any]]([] for _ in TOPICS)
    for i, step in mlx_kimi.stream_batch(model, tokenizer, [chat(f"Tell me about {topic}.") for topic in TOPICS], 24):
        together[i].append(step)
    tokens, read = sum(map(len, together)), (model.stats - before).bytes_read
    print(
        f"a batch of eight: the same: {[[s.token for s in own] for own in together] == [own[0] for own in alone]}, "
        f"{read / tokens / 1e6:.0f} MB a token against {sum(own[2] for own in alone) / tokens / 1e6:.0f}, "
        f"{sum(own[-1].generation_tps for own in together):.1f} tok/s "
        f"against {statistics.mean(own[1] for own in alone):.1f}"
    )
