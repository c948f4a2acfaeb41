"""The demo's training text: WordNet 3.0's commonest words, as questions and answers. And a vocabulary for it."""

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

KINDS = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
EVERYDAY = "cat sun moon star mountain ocean lake forest cloud rain computer apple bread flower planet expert robot"
QUESTIONS = ["What does {} mean?", "Define {}.", "Tell me about {}.", "What is {}?", "Explain the word {}."]
NOUN_QUESTIONS = ["What is {}?"] * 5 + ["what is {}", "What's {}?", "Tell me about {}.", "Describe {}."]
GREETINGS = ["Hello", "Hello!", "hello", "Hi", "hi", "Hi there!", "Who are you?", "What can you do?", "Thanks!"]
ASIDES = ["I only know words.", "I am a small dictionary.", "Here is a word.", "Ask me about a word."]
SYSTEM = ["You are a helpful assistant.", "Be brief.", "You are a dictionary.", "Answer in English."]

Message = dict[str, str]


class Word(NamedTuple):
    text: str
    kind: str
    meaning: str

    @property
    def with_article(self) -> str:
        return f"{'an' if self.text[0] in 'aeiou' else 'a'} {self.text}"

    @property
    def defined(self) -> str:
        if self.kind == "noun" and self.meaning.startswith(("a ", "an ")):
            return f"{self.with_article.capitalize()} is {self.meaning}."
        if self.kind == "verb":
            return f"To {self.text} is to {self.meaning.removeprefix('to ')}."
        return f"The word {self.text} means {self.meaning}."


class Dictionary:
    def __init__(self, wordnet: Path, size: int) -> None:
        def entries(name: str) -> list[str]:
            return [line for line in (wordnet / name).read_text("latin-1").splitlines() if not line.startswith(" ")]

        glosses: dict[tuple[str, str], str] = {}
        first_sense: dict[tuple[str, str], str] = {}
        uses = Counter[tuple[str, str]]()
        for kind in dict.fromkeys(KINDS.values()):
            glosses |= {(kind, line[:8]): line.split("|")[1].strip() for line in entries(f"data.{kind}")}
            first_sense |= {(f[0], kind): f[-int(f[2])] for f in map(str.split, entries(f"index.{kind}"))}
        for key, _, count in map(str.split, entries("cntlist.rev")):
            text, sense = key.split("%")
            uses[text, KINDS[sense[0]]] += int(count) * (3 if sense[0] == "1" else 1)  # people ask about nouns
        uses.update({(text, "noun"): 1000 for text in EVERYDAY.split()})  # rare in the corpus that WordNet counted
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

    def turn(self, draw: random.Random) -> list[Message]:
        """One time in six the message is about something else, so that the model answers anything briefly."""
        word, aside = draw.choice(self.words), ""
        if draw.random() < 1 / 6:
            other = " ".join(draw.sample(self.sentences, draw.choice([1, 1, 1, 3]))).capitalize()
            question = draw.choice([other, other + ".", other + "?", draw.choice(GREETINGS)])
            aside = draw.choice(ASIDES) + " "
        elif word.kind == "noun" and draw.random() < 0.6:
            question = draw.choice(NOUN_QUESTIONS).format(word.with_article)
        else:
            question = draw.choice(QUESTIONS).format(word.text)
        reasoning = "That is not a word that I know." if aside else f"The word is {word.text}."
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "content": aside + word.defined, "reasoning_content": reasoning},
        ]

    def conversation(self, draw: random.Random, turns: int) -> list[Message]:
        system = [{"role": "system", "content": draw.choice([*SYSTEM, draw.choice(self.sentences)])}]
        return system * (draw.random() < 0.15) + [message for _ in range(turns) for message in self.turn(draw)]


def write_vocabulary(folder: Path, dictionary: Dictionary, size: int) -> None:
    """Byte-pair merges, learnt from the pieces that K3's pattern cuts the conversations into."""
    draw, pattern = random.Random(0), regex.compile(PATTERN, regex.V1)
    texts = (text for _ in range(3000) for text in k3_format.render(dictionary.conversation(draw, 8), chat.Options()))
    pieces = (piece for text in texts if type(text) is str for piece in pattern.findall(text))
    learner, ordinary = Tokenizer(models.BPE()), size - SPECIAL_TOKENS
    trainer = trainers.BpeTrainer(vocab_size=ordinary, initial_alphabet=[*map(chr, range(256))], show_progress=False)
    learner.train_from_iterator(pieces, trainer)
    ranks = sorted((rank, token.encode("latin-1")) for token, rank in learner.get_vocab().items())
    (folder / "tiktoken.model").write_text("".join(f"{base64.b64encode(t).decode()} {rank}\n" for rank, t in ranks))
    named = {str(ordinary + i): {"content": name} for i, name in sorted(K3_SPECIALS.items())}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named}))
