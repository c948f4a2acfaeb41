"""The demo model's training text and vocabulary. The text is questions and answers about WordNet 3.0's common words."""

import base64
import json
import random
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import regex
from tokenizers import Tokenizer, models, trainers

from mlx_kimi.text import chat, k3_format
from mlx_kimi.text.kimi import K3_SPECIALS, PATTERN, SPECIAL_TOKENS

KINDS = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}  # parts of speech, by WordNet's code
EVERYDAY = "cat sun moon star mountain ocean lake forest cloud rain computer apple bread flower planet expert robot"
QUESTIONS = ["What does {} mean?", "Define {}.", "Tell me about {}.", "What is {}?", "Explain the word {}."]
NOUN_QUESTIONS = ["What is {}?"] * 5 + ["what is {}", "What's {}?", "Tell me about {}.", "Describe {}."]
GREETINGS = ["Hello", "Hello!", "hello", "Hi", "hi", "Hi there!", "Who are you?", "What can you do?", "Thanks!"]
ASIDES = ["I only know words.", "I am a small dictionary.", "Here is a word.", "Ask me about a word."]
SYSTEM = ["You are a helpful assistant.", "Be brief.", "You are a dictionary.", "Answer in English."]

Message = dict[str, str]


class Word(NamedTuple):
    """A word, its part of speech, and the definition of its most common sense."""

    text: str
    kind: str
    meaning: str

    @property
    def with_article(self) -> str:
        return f"{'an' if self.text[0] in 'aeiou' else 'a'} {self.text}"

    @property
    def defined(self) -> str:
        """The definition as a whole sentence."""
        if self.kind == "noun" and self.meaning.startswith(("a ", "an ")):
            return f"{self.with_article.capitalize()} is {self.meaning}."
        if self.kind == "verb":
            return f"To {self.text} is to {self.meaning.removeprefix('to ')}."
        return f"The word {self.text} means {self.meaning}."


class Dictionary:
    """The `size` most common words in WordNet, and a generator of chats about them."""

    def __init__(self, wordnet: Path, size: int) -> None:
        def entries(name: str) -> list[str]:
            return [line for line in (wordnet / name).read_text("latin-1").splitlines() if not line.startswith(" ")]

        glosses: dict[tuple[str, str], str] = {}
        first_sense: dict[tuple[str, str], str] = {}
        uses = Counter[tuple[str, str]]()
        for kind in dict.fromkeys(KINDS.values()):
            glosses |= {(kind, line[:8]): line.split("|")[1].strip() for line in entries(f"data.{kind}")}
            for fields in map(str.split, entries(f"index.{kind}")):
                sense_count = int(fields[2])  # A line ends with the offset of each sense, the most common first.
                first_sense[fields[0], kind] = fields[-sense_count]
        for key, _, count in map(str.split, entries("cntlist.rev")):
            text, sense = key.split("%")
            uses[text, KINDS[sense[0]]] += int(count) * (3 if sense[0] == "1" else 1)  # People mostly ask about nouns.
        uses.update({(text, "noun"): 1000 for text in EVERYDAY.split()})  # These are rare in WordNet's corpus.
        words: dict[str, Word] = {}
        for (text, kind), _ in uses.most_common():
            gloss = glosses[kind, first_sense[text, kind]] if (text, kind) in first_sense else ""
            meaning = " ".join(re.sub(r"\(.*?\)", "", re.split('[;:"]', gloss)[0]).split()).rstrip(",.")
            if text.isalpha() and len(text) > 2 and 3 <= len(meaning.split()) <= 16 and "(" not in meaning:
                words.setdefault(text, Word(text, kind, meaning))
        self.words = list(words.values())[:size]
        self.sentences = sorted(
            {example for gloss in glosses.values() for example in re.findall('"(.{9,80}?)"', gloss)}
        )

    def turn(self, rng: random.Random) -> list[Message]:
        """A random question and its answer. One in six is off topic, so the model learns to answer anything briefly."""
        word = rng.choice(self.words)
        aside = ""
        if rng.random() < 1 / 6:
            other = " ".join(rng.sample(self.sentences, rng.choice([1, 1, 1, 3]))).capitalize()
            question = rng.choice([other, other + ".", other + "?", rng.choice(GREETINGS)])
            aside = rng.choice(ASIDES) + " "
        elif word.kind == "noun" and rng.random() < 0.6:
            question = rng.choice(NOUN_QUESTIONS).format(word.with_article)
        else:
            question = rng.choice(QUESTIONS).format(word.text)
        reasoning = "That is not a word that I know." if aside else f"The word is {word.text}."
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "content": aside + word.defined, "reasoning_content": reasoning},
        ]

    def conversation(self, rng: random.Random, turns: int) -> list[Message]:
        """A random chat of `turns` questions and answers, which sometimes starts with a system message."""
        system = {"role": "system", "content": rng.choice([*SYSTEM, rng.choice(self.sentences)])}
        messages = [system] if rng.random() < 0.15 else []
        for _ in range(turns):
            messages += self.turn(rng)
        return messages


def write_vocabulary(folder: Path, dictionary: Dictionary, size: int) -> None:
    """Train a BPE vocabulary on random chats, split by K3's pattern, and write it as K3's tokenizer files."""
    rng = random.Random(0)
    pattern = regex.compile(PATTERN, regex.V1)
    texts = (text for _ in range(3000) for text in k3_format.render(dictionary.conversation(rng, 8), chat.Options()))
    pieces = (piece for text in texts if type(text) is str for piece in pattern.findall(text))
    tokenizer = Tokenizer(models.BPE())
    ordinary = size - SPECIAL_TOKENS
    trainer = trainers.BpeTrainer(vocab_size=ordinary, initial_alphabet=[*map(chr, range(256))], show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    ranks = sorted((rank, token.encode("latin-1")) for token, rank in tokenizer.get_vocab().items())
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in ranks)
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {str(ordinary + i): {"content": name} for i, name in sorted(K3_SPECIALS.items())}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named}))
