"""A seeded generator of little stories, for when no real text is at hand.

The templates are model-written. Whatever is made from these stories is labelled as synthetic.
"""

import random
import re
from collections.abc import Iterator, Sequence

GIRLS = "Mia Lily Anna Sara Zoe Emma Nora Ruby Ivy Ella Maya Rosa Lucy Amy Kira Tess".split()
BOYS = "Tom Ben Max Sam Leo Jack Omar Finn Noah Theo Ravi Hugo Tim Eli Kai Milo".split()

# One word of each kind holds for a whole story.
WORDS = {
    "thing": "ball kite hat book boat drum doll box key bell cup shoe ring coat lamp spoon shell "
    "basket train map flag brush blanket wagon",
    "animal": "dog cat bird frog fox duck bear rabbit mouse pig horse goat squirrel turtle puppy",
    "place": "park garden forest field yard village market meadow farm beach valley playground",
    "colour": "red blue green yellow purple pink white black brown golden",
    "quality": "shiny small big soft new funny pretty heavy tiny special",
    "nature": "kind brave shy curious clever cheerful quiet busy gentle playful",
    "food": "cake bread soup cheese berries cookies corn pie pears carrots",
    "adult": "mom dad grandma grandpa aunt uncle teacher neighbor",
    "spot": "tree bush rock fence bench bridge log gate",
    "game": "sing dance run jump draw paint climb read swim hop",
}

# A story takes one line from each beat of a plot. In a line, [a|b] is a choice.
OPENING = (
    "[Once upon a time, there was|There once was|Long ago, there lived] a {nature} [little |]{child} "
    "named {hero}. {He} had a {colour} {thing} [that {he} loved|and took it everywhere].",
    "{hero} was a {nature} {child} who [loved|liked] to {game}. {His} favorite thing was a "
    "{quality} {thing}.",
    "[One|On a] [sunny|cold|windy|warm|quiet] [day|morning], {hero} got a {quality} {colour} "
    "{thing} from {his} {adult}. {He} [was very proud of it|said thank you and smiled].",
    "{hero} lived near a {place} with {his} {adult}. {He} [found|was given|made] a {colour} {thing} "
    "[last spring|one summer|on {his} birthday].",
)
OUTING = (
    "[One day|That day|After lunch|Early one morning], {he} [took|carried|brought] the {thing} to "
    "the {place}.",
    "{He} [went|ran|walked|skipped] to the {place} to [play with|show everyone] the {thing}.",
    '"[Can|May] I go to the {place}?" asked {hero}. "Yes, but [take care of your {thing}|be back '
    'soon]," said {his} {adult}.',
)
PLOTS = (
    (
        (
            "[But then|Suddenly|After a while], the {thing} was gone! {hero} looked [everywhere|high "
            "and low], but could not find it.",
            "{hero} put it down to {game}. When {he} came back, the {thing} was not there. {He} "
            "[began to cry|felt very sad].",
        ),
        (
            'A {nature} {animal} [came by|heard {him}]. "[Do not worry|Cheer up]," said the {animal}. '
            '"[I will help you look|Let us look together]."',
            '{His} friend {friend} [ran over|saw {him}]. "Where did you [see it last|leave it]?" asked '
            "{friend}. {hero} thought hard.",
        ),
        (
            "They looked [under|behind|around] the {spot}, and there was the {colour} {thing}!",
            "At last they saw something {colour} [by|near|behind] the {spot}. It was the {thing}!",
        ),
    ),
    (
        (
            'There {he} met {friend}, who had nothing to play with. "[Can I try|May I hold] your '
            '{thing}?" asked {friend}.',
            "A [little|lonely|young] {animal} sat by the {spot} and looked at the {thing}. It wanted "
            "to play too.",
        ),
        (
            '"No, it is mine!" said {hero}. But playing alone was [no fun|not as nice as {he} hoped].',
            "{hero} did not want to share. Then {he} remembered what {his} {adult} said about being "
            "kind.",
        ),
        (
            '"[Let us take turns|We can share it]," said {hero}. They played with the {thing} until '
            "[the sun went down|it was time for dinner].",
            "So {hero} held out the {thing}. Soon they were both [laughing|having a great time].",
        ),
    ),
    (
        (
            "{hero} [tripped over a stone|ran too fast|slipped in the mud], and the {thing} fell and "
            "broke. [Oh no!|What a mess!]",
            "A [big|clumsy|sleepy] {animal} [stepped|sat] on the {thing} by mistake. Now it was broken.",
        ),
        (
            '{hero} [ran home to|went to find] {his} {adult}. "[We can fix it|It is not so bad]," said '
            "{his} {adult}.",
            '"I know what to do," said {friend}, who had some [glue|tape|string] in a bag.',
        ),
        (
            "They worked [slowly and with care|all afternoon], and soon the {thing} was as good as new.",
            "It took [two|three|many] tries, but in the end the {thing} was [fixed|whole again].",
        ),
    ),
    (
        (
            "[Soon|All at once], dark clouds came and it began to [rain|snow]. {hero} held the {thing} "
            "tight and hid by the {spot}.",
            "Then {he} heard a [strange|loud|sad] noise behind the {spot}. {He} was a little scared, "
            "but {he} went to look.",
        ),
        (
            "There was a [small|wet|hungry|lost] {animal}, all alone. It was [shaking|very cold].",
            'A baby {animal} was there. "[I cannot find my home|I want my mother]," it said.',
        ),
        (
            "{hero} gave the {animal} some {food} and let it see the {thing}. It felt better at once.",
            "{hero} picked up the {thing} and walked the {animal} all the way home.",
        ),
    ),
    (
        (
            '{friend} was there too. "Let us see who can {game} the best," said {friend}. "The winner '
            'keeps the {thing} for a day!"',
            'A {nature} {animal} was learning to {game}. "[Come and try|Do you want to try]?" it asked. '
            "{hero} put the {thing} on the {spot}.",
        ),
        (
            "At first {hero} was not good at it. {He} [wanted to give up|fell down and frowned].",
            "It was much harder than it looked. {hero} took a deep breath.",
        ),
        (
            "{He} tried again and again, and at last {he} could {game} very well. Everyone [clapped|cheered].",
            "{hero} did not win, but {he} had so much fun that {he} almost forgot the {thing}.",
        ),
    ),
)
ENDING = (
    "{hero} was [so|very] happy. {He} went home and ate {food} with {his} {adult}.",
    "From that day on, {hero} [took good care of|always smiled at] {his} {thing}.",
    "That night, {hero} [fell asleep|went to bed] with the {thing} next to {him}. It had been a "
    "[good|long|wonderful] day.",
    "{hero} learned that [it is good to help|friends make things better|it is good to keep trying]. "
    "The end.",
)


def synthetic_stories(count: int, seed: int = 0) -> Iterator[str]:
    """Yields `count` stories, which are the same for the same seed."""
    rng = random.Random(seed)
    return (_story(rng) for _ in range(count))


def _story(rng: random.Random) -> str:
    hero, friend = rng.sample(GIRLS + BOYS, 2)
    if hero in GIRLS:
        child, he, him, his = "girl", "she", "her", "her"
    else:
        child, he, him, his = "boy", "he", "him", "his"
    words = {kind: rng.choice(options.split()) for kind, options in WORDS.items()}
    words |= {"hero": hero, "friend": friend, "child": child, "he": he, "him": him, "his": his}
    words |= {"He": he.title(), "His": his.title()}
    beats = (OPENING, OUTING, *rng.choice(PLOTS), ENDING)
    opening, outing, *plot, ending = [_line(beat, rng) for beat in beats]
    return f"{opening} {outing}\n{' '.join(plot)}\n{ending}".format(**words)


def _line(beat: Sequence[str], rng: random.Random) -> str:
    """Draws one of a beat's lines, and makes each [a|b] choice in it."""
    line = rng.choice(beat)
    return re.sub(r"\[(.*?)\]", lambda choice: rng.choice(choice[1].split("|")), line)
