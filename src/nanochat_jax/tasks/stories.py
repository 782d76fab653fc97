"""The demo's requests for stories about given names and things, made from any text.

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

from nanochat_jax.data.packing import Documents
from nanochat_jax.data.tokenizer import Tokenizer

MOST_NAMES = 24
MOST_THINGS = 32
MOST_PASSAGES = 30_000
ENOUGH_WHOLE_DOCUMENTS = 500  # with fewer, long documents are cut into passages too
OPENING_WORDS = 25  # a text's subject must appear within these
ENOUGH_WITH_NAMES = 8  # with this many texts on a thing, those without a name are left out
HOLD_OUT_ONE_IN = 8  # pairs of a name and a thing, which are never asked for in training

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
        """Words the request, as in "Tell me a story about Mia and a kite"."""
        topics = []
        if self.name:
            topics.append(self.name)
        if self.thing:
            article = "an" if self.thing[0] in "aeiou" else "a"
            topics.append(f"{article} {self.thing}")
        return template.format(f" about {' and '.join(topics)}" if topics else "")

    @property
    def is_held_out(self) -> bool:
        key = zlib.crc32(f"{self.name} {self.thing}".encode())
        return bool(self.name and self.thing) and key % HOLD_OUT_ONE_IN == 0


class StoryTask:
    """Pairs passages, and single sentences of them, with requests that they answer."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.names = _common_names(texts)
        self.things = _central_things(texts)
        self._stand_ins = _names_by_pronoun(texts, self.names)
        self._stories = self._by_thing(texts)
        sentences = _opening_sentences(texts) or texts
        self._sentences = self._by_thing(sentences)
        self._things_between = _things_by_neighbours(sentences, self.things)

    def story(self, rng: random.Random) -> tuple[str, str]:
        """Draws a request for a story, and a story that answers it."""
        return self._request_for(*rng.choice(rng.choice(self._stories)), STORY_REQUESTS, rng)

    def sentence(self, rng: random.Random) -> tuple[str, str]:
        """Draws a request for a sentence, and a sentence that answers it."""
        subject, text = rng.choice(rng.choice(self._sentences))
        # With its thing swapped too, a sentence can't be learned by heart.
        words = ["", *_WORD.findall(text), ""]
        if subject.thing and words.count(subject.thing) == 1:
            place = words.index(subject.thing)
            thing = rng.choice(self._things_between[words[place - 1], words[place + 1]])
            if not mentions(text, thing):
                text = re.sub(rf"\b{subject.thing}\b", thing, text)
                subject = Subject(subject.name, thing)
        return self._request_for(subject, text, SENTENCE_REQUESTS, rng)

    def held_out(self) -> list[Subject]:
        """Returns the pairs of a name and a thing that training never asks for."""
        subjects = [Subject(name, thing) for name in self.names for thing in self.things]
        return [subject for subject in subjects if subject.is_held_out]

    def _by_thing(self, texts: Sequence[str]) -> list[list[tuple[Subject, str]]]:
        """Groups texts by the thing that they are about, with a name where there are enough.

        Drawing a group first teaches the rare things as well as the common ones.
        """
        names, things = set(self.names), set(self.things)
        by_thing: defaultdict[str | None, list[tuple[Subject, str]]] = defaultdict(list)
        for text in texts:
            words = _WORD.findall(text)
            name = next((word for word in words[:OPENING_WORDS] if word in names), None)
            # A story must come to its thing early and come back to it. A sentence just has it.
            early_things = sorted(things.intersection(words[:OPENING_WORDS]))
            least_mentions = 3 if len(words) > 2 * OPENING_WORDS else 1
            its_things = [thing for thing in early_things if words.count(thing) >= least_mentions]
            for thing in its_things:
                by_thing[thing].append((Subject(name, thing), text))
            if not its_things:
                by_thing[None].append((Subject(name), text))
        groups = []
        for group in by_thing.values():
            with_names = [(subject, text) for subject, text in group if subject.name]
            groups.append(with_names if len(with_names) >= ENOUGH_WITH_NAMES else group)
        return groups

    def _request_for(
        self, subject: Subject, text: str, requests: Sequence[str], rng: random.Random
    ) -> tuple[str, str]:
        # Swapping the name teaches the rare names as well as the common ones.
        name, thing = subject.name, subject.thing
        if name:
            new_name = rng.choice(self._stand_ins[name])
            if not mentions(text, new_name):
                text = re.sub(rf"\b{name}\b", new_name, text)
                name = new_name
        # Most requests give both the name and the thing, some give one, and a few give neither.
        options = [Subject(name, thing)] * 12 + [Subject(name)] * 3 + [Subject(None, thing)] * 4
        allowed = [option for option in options if not option.is_held_out]
        asked_for = rng.choice([*allowed, Subject()])
        return asked_for.request(rng.choice(requests)), text


def passages(documents: Documents, tokenizer: Tokenizer, most_tokens: int) -> list[str]:
    """Returns the documents that fit as text, and if those are few, pieces of the others too."""
    offsets = documents.offsets[: MOST_PASSAGES + 1].tolist()
    spans = [(start + 1, end) for start, end in itertools.pairwise(offsets)]
    fitting = [(start, end) for start, end in spans if end - start <= most_tokens]
    if len(fitting) >= ENOUGH_WHOLE_DOCUMENTS:
        spans = fitting
    texts: list[str] = []
    for start, end in spans:
        while start < end and len(texts) < MOST_PASSAGES:
            ids = documents.tokens[start : min(end, start + most_tokens)].tolist()
            if start + len(ids) < end:
                ids = _up_to_a_break(ids, tokenizer)
            texts.append(tokenizer.decode(ids).strip("\ufffd").strip())
            start += len(ids)
    return [text for text in texts if text]


def mentions(text: str, word: str) -> bool:
    """Tells whether a text has a word or its plural, in any case."""
    return re.search(rf"\b{word}s?\b", text, re.IGNORECASE) is not None


def mention_rates(subjects: list[Subject], stories: list[str]) -> dict[str, float] | None:
    """Returns the share of the stories that have their subject's name, its thing, and both."""
    if not subjects:
        return None
    hits = {"name": 0, "thing": 0, "both": 0}
    for subject, story in zip(subjects, stories, strict=True):
        has_name = mentions(story, str(subject.name))
        has_thing = mentions(story, str(subject.thing))
        hits["name"] += has_name
        hits["thing"] += has_thing
        hits["both"] += has_name and has_thing
    return {key: count / len(subjects) for key, count in hits.items()}


def _up_to_a_break(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Cuts ids after the last paragraph, or else sentence, that ends in their second half."""
    for marks in ((b"\n\n",), (b".", b"!", b"?", b"\n")):
        for end in range(len(ids), len(ids) // 2, -1):
            if tokenizer.spelling(ids[end - 1]).endswith(marks):
                return ids[:end]
    return ids


def _opening_sentences(texts: Sequence[str]) -> list[str]:
    """Returns each text's first five sentences, but for those with speech in them."""
    # Later sentences lean on earlier ones, and make little sense alone.
    sentences = [piece.strip() for text in texts for piece in _SENTENCE_END.split(text, 5)[:5]]
    return [sentence for sentence in sentences if sentence and '"' not in sentence]


def _common_names(texts: Sequence[str]) -> list[str]:
    """Finds the words that many texts capitalise in mid-sentence, and hardly any don't."""
    occurrences = Counter(_WORD.findall(" ".join(texts)))
    texts_with: Counter[str] = Counter()
    for text in texts:
        # Sorted, so that names of equal counts come in the same order in every process.
        texts_with.update(sorted(set(_MID_SENTENCE_CAPITAL.findall(text))))
    names = [
        word
        for word, _ in texts_with.most_common()
        if occurrences[word.lower()] * 20 < occurrences[word]
    ]
    return names[:MOST_NAMES]


def _central_things(texts: Sequence[str]) -> list[str]:
    """Finds the nouns that texts come back to, as a story does to its ball or its dog."""
    central: Counter[str] = Counter()
    for text in texts:
        after_the = Counter(re.findall(r"[Tt]he ([a-z]{3,})", text))
        central.update(word for word, count in after_the.items() if count >= 2)
    # An adjective recurs after "the" as well, but it hardly ever ends a sentence after "a".
    ending = Counter(re.findall(r" an? (?:[a-z]+ )?([a-z]+)[.!]", " ".join(texts)))
    nouns = [word for word, count in central.most_common() if ending[word] * 8 > count]
    return nouns[:MOST_THINGS]


def _things_by_neighbours(
    texts: Sequence[str], things: list[str]
) -> dict[tuple[str, str], list[str]]:
    """Returns the things that have stood between each two words, and so may replace each other."""
    between: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    known = set(things)
    for text in texts:
        words = ["", *_WORD.findall(text), ""]
        for before, word, after in zip(words, words[1:], words[2:], strict=False):
            if word in known:
                between[before, after].add(word)
    return {neighbours: sorted(group) for neighbours, group in between.items()}


def _names_by_pronoun(texts: Sequence[str], names: list[str]) -> dict[str, list[str]]:
    """Returns, for each name, those that can stand in for it without making the pronouns wrong."""
    leaning: Counter[str] = Counter()
    for name, pronoun in re.findall(r"([A-Z][a-z]+)[^.A-Z]{0,80}\. (She|He) ", " ".join(texts)):
        leaning[name] += 1 if pronoun == "She" else -1
    with_she = [name for name in names if leaning[name] > 0]
    with_he = [name for name in names if leaning[name] <= 0]
    return {name: with_she if name in with_she else with_he for name in names}
