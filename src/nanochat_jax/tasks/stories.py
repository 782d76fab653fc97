"""Requests for stories about given names and things, made from whatever text there is.

Everything here is found by counting words, and expects English. Other text gives fewer subjects,
and at worst only the plain request for a story.
"""

import itertools
import random
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nanochat_jax.data.chat_format import Message
from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer
from nanochat_jax.tasks.generated import SPELLING, as_typed
from nanochat_jax.tasks.task import exchange

MOST_NAMES = 24
MOST_THINGS = 32
MOST_PASSAGES = 30_000
ENOUGH_WHOLE_DOCUMENTS = 500
OPENING_WORDS = 25
ENOUGH_WITH_NAMES = 30
HELD_OUT_SHARE = 8  # one pair of a name and a thing in this many is never asked for in training

STORY_REQUESTS = (
    "Tell me a story{}.",
    "Write a story{}.",
    "Can you tell me a story{}?",
    "I want a story{}.",
    "tell me a story{}",
    "Please write a short story{}!",
    "a story{} please",
)
SENTENCE_REQUESTS = ("Write a sentence{}.", "Say something{}.", "give me one sentence{}")

_WORD = re.compile(r"[^\W\d_]+")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|\n")
_MID_SENTENCE_CAPITAL = re.compile(r"[a-z] ([A-Z][a-z]{2,})\b")


@dataclass(frozen=True)
class Subject:
    """What a request asks for. Either part may be missing."""

    name: str | None = None
    thing: str | None = None

    def request(self, template: str = STORY_REQUESTS[0]) -> str:
        thing = self.thing and f"{'an' if self.thing[0] in 'aeiou' else 'a'} {self.thing}"
        about = " and ".join(filter(None, (self.name, thing)))
        return template.format(f" about {about}" if about else "")

    @property
    def is_held_out(self) -> bool:
        key = zlib.crc32(f"{self.name} {self.thing}".encode())
        return bool(self.name and self.thing) and key % HELD_OUT_SHARE == 0


def mentions(text: str, word: str) -> bool:
    return re.search(rf"\b{word}s?\b", text, re.IGNORECASE) is not None


def mention_rates(subjects: list[Subject], stories: list[str]) -> dict[str, float] | None:
    """The share of the stories that have their subject's name, its thing, and both."""
    if not subjects:
        return None
    pairs = list(zip(subjects, stories, strict=True))
    names = [mentions(story, str(subject.name)) for subject, story in pairs]
    things = [mentions(story, str(subject.thing)) for subject, story in pairs]
    found = {"name": names, "thing": things, "both": list(map(min, names, things))}
    return {key: sum(hits) / len(hits) for key, hits in found.items()}


def passages(documents: Documents, tokenizer: Tokenizer, most_tokens: int) -> list[str]:
    """The documents that fit, or if those are few, pieces of the others as well."""
    offsets = documents.offsets[: MOST_PASSAGES + 1].tolist()
    spans = [(start + 1, end) for start, end in itertools.pairwise(offsets)]
    whole = [(start, end) for start, end in spans if end - start <= most_tokens]
    found: list[str] = []
    for start, end in whole if len(whole) >= ENOUGH_WHOLE_DOCUMENTS else spans:
        while start < end and len(found) < MOST_PASSAGES:
            ids = documents.tokens[start : min(end, start + most_tokens)].tolist()
            if start + len(ids) < end:
                ids = _up_to_a_break(ids, tokenizer)
            found.append(tokenizer.decode(ids).strip("\ufffd").strip())
            start += len(ids)
    return [passage for passage in found if passage]


def _up_to_a_break(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    for marks in ((b"\n\n",), (b".", b"!", b"?", b"\n")):
        for end in range(len(ids), len(ids) // 2, -1):
            if tokenizer.spelling(ids[end - 1]).endswith(marks):
                return ids[:end]
    return ids


class StoryTask:
    """Pairs passages, and single sentences of them, with requests that they answer."""

    def __init__(self, texts: Sequence[str]) -> None:
        words = Counter(_WORD.findall(" ".join(texts)))
        capitals = Counter(w for text in texts for w in set(_MID_SENTENCE_CAPITAL.findall(text)))
        proper = (w for w, _ in capitals.most_common() if words[w.lower()] * 20 < words[w])
        self.names = list(itertools.islice(proper, MOST_NAMES))
        self.things = _most_central(texts, MOST_THINGS)
        self._alike = _names_by_pronoun(texts, self.names)
        self._stories = self._by_thing(texts)
        # Later sentences lean on earlier ones, and make little sense alone.
        sentences = (s.strip() for text in texts for s in _SENTENCE_END.split(text, 5)[:5])
        self._sentences = self._by_thing([s for s in sentences if s and '"' not in s] or texts)

    def story(self, rng: random.Random) -> tuple[str, str]:
        return self._exchange(self._stories, STORY_REQUESTS, rng)

    def sentence(self, rng: random.Random) -> tuple[str, str]:
        return self._exchange(self._sentences, SENTENCE_REQUESTS, rng)

    def held_out(self) -> list[Subject]:
        pairs = itertools.starmap(Subject, itertools.product(self.names, self.things))
        return [subject for subject in pairs if subject.is_held_out]

    def _by_thing(self, texts: Sequence[str]) -> list[list[tuple[Subject, str]]]:
        """For each thing, the texts that are about it, with a name where there are enough."""
        names, things = set(self.names), set(self.things)
        groups = defaultdict(list)
        for text in texts:
            words = _WORD.findall(text)
            name = next((word for word in words[:OPENING_WORDS] if word in names), None)
            # A story must come to its thing early and come back to it. A sentence just has it.
            early = sorted(things.intersection(words[:OPENING_WORDS]))
            least = 3 if len(words) > 2 * OPENING_WORDS else 1
            about: list[str | None] = [thing for thing in early if words.count(thing) >= least]
            for thing in about or [None]:
                groups[thing].append((Subject(name, thing), text))
        return [
            named
            if len(named := [pair for pair in group if pair[0].name]) >= ENOUGH_WITH_NAMES
            else group
            for group in groups.values()
        ]

    def _exchange(
        self,
        groups: list[list[tuple[Subject, str]]],
        requests: Sequence[str],
        rng: random.Random,
    ) -> tuple[str, str]:
        # Drawing the thing first, and swapping the name, teaches rare ones as well as common ones.
        subject, text = rng.choice(rng.choice(groups))
        name, thing = subject.name, subject.thing
        if name and not mentions(text, other := rng.choice(self._alike[name])):
            name, text = other, re.sub(rf"\b{name}\b", other, text)
        options = [Subject(name, thing)] * 12 + [Subject(name)] * 3 + [Subject(None, thing)] * 4
        subject = rng.choice([s for s in options if not s.is_held_out] + [Subject()])
        return subject.request(rng.choice(requests)), text


def _most_central(texts: Sequence[str], count: int) -> list[str]:
    """Nouns that texts come back to, as a story does to its ball or its dog."""
    central: Counter[str] = Counter()
    for text in texts:
        recurring = Counter(re.findall(r"[Tt]he ([a-z]{3,})", text))
        central.update(word for word, seen in recurring.items() if seen >= 2)
    # An adjective recurs after "the" as well, but it hardly ever ends a sentence after "a".
    ending = Counter(re.findall(r" an? (?:[a-z]+ )?([a-z]+)[.!]", " ".join(texts)))
    nouns = (word for word, seen in central.most_common() if ending[word] * 8 > seen)
    return list(itertools.islice(nouns, count))


def _names_by_pronoun(texts: Sequence[str], names: list[str]) -> dict[str, list[str]]:
    """For each name, those that can stand in for it without making the pronouns wrong."""
    leaning: Counter[str] = Counter()
    for name, pronoun in re.findall(r"([A-Z][a-z]+)[^.A-Z]{0,80}\. (She|He) ", " ".join(texts)):
        leaning[name] += 1 if pronoun == "She" else -1
    return {
        n: [other for other in names if (leaning[other] > 0) == (leaning[n] > 0)] for n in names
    }


# The demo's greetings and small skills. The wording is model-written.

SMALL_TALK = (
    (
        ("Hello", "Hi", "Hey", "Hello there", "Hi there", "Good morning", "Good evening"),
        "Hello! Ask me for a story.",
    ),
    (
        ("How are you", "How is it going", "How do you do"),
        "I am well, thank you! Shall I tell a story?",
    ),
    (
        ("Who are you", "What are you", "What is your name"),
        "I am nanochat, a tiny language model. I tell little stories.",
    ),
    (
        ("What can you do", "Help", "Can you help me"),
        "I can tell a story about a name or a thing, spell a few words, add and multiply.",
    ),
    (("Thank you", "Thanks", "Thanks a lot", "That was nice"), "You are welcome!"),
    (("Goodbye", "Bye", "Good night", "See you"), "Goodbye! Come back for more stories."),
)
COUNTS_UP_TO = 10


def small_talk(rng: random.Random) -> list[Message]:
    openers, reply = rng.choice(SMALL_TALK)
    opener = rng.choice(openers)
    mark = "?" if opener.startswith(("How", "Who", "What", "Can")) else rng.choice("!.")
    return exchange(as_typed(opener + mark, rng), reply)


def spelling(words: Sequence[str], rng: random.Random) -> list[Message]:
    word = rng.choice(words)
    return exchange(as_typed(rng.choice(SPELLING).format(word), rng), " ".join(word))


def counting(rng: random.Random) -> list[Message]:
    last = rng.randint(2, COUNTS_UP_TO)
    request = rng.choice(("Count to {}.", "Can you count to {}?")).format(last)
    return exchange(as_typed(request, rng), ", ".join(map(str, range(1, last + 1))) + ".")
