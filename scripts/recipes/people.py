"""The demo adapter's task: one sentence about a person in, one JSON record out. All the people are generated."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

Row = dict[str, str]

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string"},
        "company": {"type": "string"},
        "remote": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "company", "remote"],
    "additionalProperties": False,
}

_FIRST = """
Aaron Abena Adele Ahmed Aiko Alan Alejandro Alice Amara Amir Ana Anders Anika Arjun Astrid Ben Bianca Boris Bruno
Camille Carlos Carmen Chen Chloe Clara Daniel Daria David Deepa Diego Dmitri Elena Eli Emeka Emily Emma Erik Esther
Farah Fatima Felix Fiona Freya Gabriel George Giulia Grace Greta Hana Hannah Hassan Helen Henrik Hiro Hugo Ian Ibrahim
Ines Ingrid Irene Isaac Ivan Jack Jamal James Jana Javier Jin John Jonas Julia Kai Kamala Karim Kate Kenji Kofi Lars
Laura Leila Leo Liam Lina Lucas Lucy Luis Malik Marco Maria Mark Marta Mateo Maya Mei Michael Mina Nadia Naomi Nikhil
Nina Noah Nora Olga Oliver Omar Oscar Pablo Paul Pedro Petra Priya Rafael Rahul Ravi Rosa Ruth Sam Sana Sara Sean
Sergei Simon Sofia Sven Tara Tariq Theo Thomas Tom Uma Valentina Victor Wei William Xavier Yara Yuki Yusuf Zara Zoe
""".split()
_LAST = """
Abbott Adeyemi Aziz Alvarez Andersen Baker Banerjee Becker Bianchi Brown Campbell Castro Chang Choi Clark Cohen Costa
Davis Demir Diaz Dubois Edwards Eriksson Evans Fernandez Fischer Flores Garcia Gomez Green Gupta Haddad Hall Hansen
Harris Hoffmann Horvath Huang Hussain Iqbal Ito Ivanov Jackson Jensen Johnson Jones Kaplan Kaya Kelly Khan Kim Klein
Kovacs Kowalski Kumar Larsen Lee Lewis Lindqvist Liu Lopez Martin Mehta Mendoza Mensah Miller Moreau Morris Murphy
Nakamura Nguyen Nielsen Novak O'Brien Okafor Olsen Ortiz Park Patel Pereira Petrov Popescu Quinn Rahman Reyes Rivera
Roberts Romano Rossi Santos Sato Schmidt Shah Sharma Silva Singh Smith Suzuki Tanaka Taylor Thompson Torres Tran
Turner Vargas Volkov Wagner Walker Wang Weber White Williams Wilson Wong Wright Yamamoto Yang Yilmaz Young Zhang
""".split()
_CITIES = """
Accra,Amsterdam,Athens,Atlanta,Auckland,Austin,Bangkok,Barcelona,Beijing,Bergen,Berlin,Bogota,Boston,Brisbane,
Bristol,Brussels,Budapest,Buenos Aires,Cairo,Calgary,Cape Town,Chennai,Chicago,Copenhagen,Dallas,Delhi,Denver,Dubai,
Dublin,Edinburgh,Geneva,Glasgow,Hamburg,Hanoi,Helsinki,Hong Kong,Houston,Istanbul,Jakarta,Krakow,Kuala Lumpur,Kyoto,
Lagos,Leeds,Lima,Lisbon,London,Los Angeles,Lyon,Madrid,Manila,Melbourne,Mexico City,Miami,Milan,Montreal,Mumbai,
Munich,Nairobi,Naples,New York,Osaka,Oslo,Ottawa,Paris,Perth,Portland,Porto,Prague,Pune,Quito,Riga,Rome,San Diego,
San Francisco,Santiago,Seattle,Seoul,Singapore,Stockholm,Sydney,Taipei,Tallinn,Tel Aviv,Tokyo,Toronto,Valencia,
Vancouver,Vienna,Warsaw,Zurich
""".replace("\n", "").split(",")
_STEMS = """
Acme Alder Apex Arbor Atlas Aurora Beacon Birch Bluebird Bolt Brightwave Cedar Cinder Cobalt Comet Coral Crest Delta
Drift Echo Ember Evergreen Falcon Fern Flint Forge Globex Granite Harbor Helix Horizon Indigo Initech Ironwood Juniper
Kestrel Lantern Lumen Maple Meridian Mosaic Nimbus Northwind Nova Oak Onyx Orbit Pinnacle Pioneer Pixel Prism Quartz
Redwood Ridge Riverstone Sable Sierra Solstice Sparrow Summit Sunrise Tidal Timber Vertex Vista Willow
""".split()
_TRADES = """
Analytics Bank Capital Consulting Corp Design Dynamics Energy Foods Games Group Health Inc Industries Labs Logistics
Media Motors Partners Robotics Software Solutions Studios Systems Tech
""".split()
_LISTS = (_FIRST, _LAST, _CITIES, _STEMS)

# How the place of work is said: as an adverbial, and as an adjective.
_WHERE = {
    True: [
        "remotely",
        "from home",
        "fully remotely",
        "in a remote role",
        "on a remote basis",
        "without going to the office",
        "from a home office",
        "by telecommuting",
    ],
    False: [
        "on site",
        "on-site",
        "in the office",
        "in person",
        "from the office",
        "at the office every day",
        "onsite",
        "at headquarters",
        "on the premises",
        "on location",
    ],
}
_KIND = {
    True: ["remote", "fully remote", "work-from-home", "home-based"],
    False: ["on-site", "office-based", "in-office", "in-person"],
}
_OPENINGS = [
    "",
    "",
    "",
    "",
    "",
    "Meet ",
    "This is ",
    "Our new contact is ",
    "Say hello to ",
    "Please add ",
    "I spoke with ",
]
_SUBJECTS = [  # the facts that each states, and its text
    ("", "{name}"),
    ("a", "{name}, {age},"),
    ("a", "{name} ({age})"),
    ("a", "{name}, aged {age},"),
    ("a", "{age}-year-old {name}"),
    ("a", "{name}, who is {age} years old,"),
    ("c", "{name} from {city}"),
    ("c", "{name} of {city}"),
    ("c", "{city} resident {name}"),
    ("c", "{city}-based {name}"),
    ("ac", "{name}, a {age}-year-old from {city},"),
    ("ac", "{name} ({age}, {city})"),
    ("ac", "{name}, age {age}, of {city},"),
    ("w", "{name}, a {kind} employee of {company},"),
    ("w", "{name}, who works {where} for {company},"),
    ("e", "{company} employee {name}"),
    ("e", "{company}'s {name}"),
    ("e", "{name}, an engineer at {company},"),
    ("e", "{name} of {company}"),
    ("ae", "{name}, a {age}-year-old analyst with {company},"),
    ("ce", "{name}, a designer at {company} in {city},"),
    ("w", "{company}'s {kind} hire {name}"),
]
_LEADS = [("a", "At {age}, "), ("a", "Now {age}, "), ("c", "Based in {city}, "), ("c", "Living in {city}, ")]
_LEADS += [
    ("c", "In {city}, "),
    ("w", "Working {where} for {company}, "),
    ("e", "Employed by {company}, "),
    ("e", "At {company}, "),
]
_CLAUSES = {
    "a": ["is {age}", "is {age} years old", "just turned {age}", "is aged {age}", "turned {age} this year"],
    "c": [
        "lives in {city}",
        "is based in {city}",
        "resides in {city}",
        "calls {city} home",
        "has settled in {city}",
        "moved to {city}",
        "is from {city}",
        "has a flat in {city}",
    ],
    "w": [
        "works {where} for {company}",
        "works for {company} {where}",
        "works at {company} {where}",
        "works {where} at {company}",
        "is employed by {company} {where}",
        "has a {kind} job at {company}",
        "holds a {kind} position with {company}",
        "joined {company} as a {kind} worker",
        "is on the {kind} staff of {company}",
        "was hired by {company} to work {where}",
        "is with {company}, working {where}",
    ],
    "m": ["works {where}", "does the job {where}", "has a {kind} role", "is {kind}"],
}


def _wording(rng: random.Random) -> str:
    stated, subject = rng.choice(_SUBJECTS)
    opening = rng.choice(_OPENINGS)
    leads = [
        (facts, lead) for facts, lead in _LEADS if not set(facts.replace("e", "w")) & set(stated.replace("e", "w"))
    ]
    if not opening and rng.random() < 0.3:
        facts, lead = rng.choice(leads)
        stated, subject = stated + facts, lead + subject
    missing = [fact for fact in "acw" if fact not in stated]
    missing = ["m" if fact == "w" and "e" in stated else fact for fact in missing]
    if not missing:
        return _wording(rng)
    rng.shuffle(missing)
    *clauses, last = [rng.choice(_CLAUSES[fact]) for fact in missing]
    predicate = ", ".join(clauses) + (rng.choice([" and ", ", and "]) if clauses else "") + last
    return f"{opening}{subject.rstrip(',')}, who {predicate}." if opening else f"{subject} {predicate}."


def _share(items: list[str], held_out: bool) -> list[str]:
    """Every fifth item is kept for evaluation."""
    return [item for index, item in enumerate(items) if (index % 5 == 0) == held_out]


def _rows(count: int, rng: random.Random, held_out: bool, fields: Callable[[], tuple[str, ...]]) -> list[Row]:
    rows: list[Row] = []
    while len(rows) < count:
        wording = _wording(rng)
        if (random.Random(wording).random() < 0.2) != held_out:
            continue
        (name, city, company), remote = fields(), rng.random() < 0.5
        record = {"name": name, "age": rng.randint(18, 79), "city": city, "company": company, "remote": remote}
        sentence = wording.format(**record, where=rng.choice(_WHERE[remote]), kind=rng.choice(_KIND[remote]))
        sentence = re.sub(r" a (?=on|in-|office)", " an ", sentence)
        rows.append({"prompt": sentence, "completion": json.dumps(record)})
    return rows


def held_out_examples(count: int, seed: int) -> list[Row]:
    """They share no first name, last name, city, company name or whole wording with the training examples."""
    rng = random.Random(seed)

    def fields() -> tuple[str, ...]:
        first, last, city, stem = (rng.choice(_share(items, True)) for items in _LISTS)
        return f"{first} {last}", city, stem + (f" {rng.choice(_TRADES)}" if rng.random() < 0.65 else "")

    return _rows(count, rng, True, fields)


def training_examples(count: int, seed: int, vocabulary: Mapping[str, int]) -> list[Row]:
    """Names come from thousands of words, or the masks would learn the names and not how to copy them.

    Most are capitalised words of the model's `vocabulary`, or are made up in their style. It maps each word that is one
    token after a space to its number of tokens after a quote. Those that fall apart most are hardest, and drawn most.
    """
    rng = random.Random(seed)
    reserved = {word for items in _LISTS for item in _share(items, True) for word in item.split()}
    words = sorted({word for word in vocabulary if re.fullmatch("[A-Z][a-z]{2,9}", word)} - reserved)
    proper = [word for word in words if word.lower() not in vocabulary]
    letters = defaultdict(list)
    for word in proper + [word for items in _LISTS for word in _share(items, False) if word.isalpha()]:
        for at, letter in enumerate([*word, ""]):
            letters[word[:at][-2:]].append(letter)

    def made_up() -> str:
        word = ""
        while letter := rng.choice(letters[word[-2:]]):
            word += letter
        return word if 3 <= len(word) <= 9 and word not in reserved else made_up()

    def pick(listed: list[str], ordinary: float = 0.05) -> str:
        source = rng.choices([_share(listed, False), words, proper, []], [0.2, ordinary, 0.45, 0.3])[0]
        return rng.choices(source, [vocabulary.get(word, 2) ** 2 for word in source])[0] if source else made_up()

    def fields() -> tuple[str, ...]:
        name = pick(_FIRST) + " " + pick(_LAST) + (rng.choice(" -") + pick(_LAST) if rng.random() < 0.04 else "")
        city = pick(_CITIES) + (f" {rng.choice(proper)}" if rng.random() < 0.12 else "")
        trade = rng.choices(["", f" {rng.choice(_TRADES)}", f" {rng.choice(words)}"], [0.35, 0.4, 0.25])[0]
        return name, city, pick(_STEMS, ordinary=0.6) + trade

    return _rows(count, rng, False, fields)
