"""Random JSON schemas and regular expressions, with the keywords combined in careless ways."""

from random import Random

NAMES = ["a", "b", "ab", "é", 'q"', "x y", "type", "title"]
CONSTANTS = [
    None,
    True,
    0,
    1,
    -7,
    2.5,
    1e-7,
    "",
    "a",
    "a\nb",
    '"\\',
    "語",
    [],
    [1, "a"],
    {"a": None, "b": [2]},
]
BOUNDS = [-1e12, -100, -3, -0.5, 0, 1e-7, 0.25, 1, 2.5, 7, 100, 12345, 2**63]
FORMATS = ["date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6", "email", "uri", "hostname", "odd"]
ATOMS = [
    *"abc1 é",
    r"\d",
    r"\w",
    r"\s",
    r"\S",
    r"\W",
    r"\.",
    r"\\",
    '"',
    r"\n",
    ".",
    "[a-c]",
    "[^a-z]",
    r"[^\d\s]",
]
ATOMS += ['["a]', "[а-я]", r"[\w-]", r"\u00e9", "[a-z]", "[A-Za-z0-9]"]
COUNTS = ["", "", "", "", "?", "*", "+", "{2}", "{1,3}", "{2,}", "{0,5}", "+?"]


def random_regex(random: Random, depth: int = 0, atoms: list[str] = ATOMS, groups: float = 0.2) -> str:
    def item() -> str:
        if depth < 2 and random.random() < groups:
            inner = random_regex(random, depth + 1, atoms, groups)
            return f"({random.choice(['', '?:'])}{inner}){random.choice(COUNTS[2:])}"
        return random.choice(atoms) + random.choice(COUNTS)

    branches = ["".join(item() for _ in range(random.randint(1, 3))) for _ in range(random.choice([1, 1, 2]))]
    return "|".join(branches)


def keywords_of(kind: str, random: Random, depth: int) -> dict:
    def inner():
        return random_part(random, depth + 1)

    def count(most=3):
        return lambda: random.randint(0, most)

    def bound():
        return random.choice(BOUNDS)

    def pattern():
        return random.choice(["^({})$", "^({})$", "{}", "^{}", "({})$"]).format(random_regex(random, 1))

    numbers = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], (0.25, bound))
    numbers["multipleOf"] = (0.15, lambda: random.choice([1, 2, 7, 10, 0.5]))
    chances = {
        "integer": numbers,
        "number": numbers,
        "string": {
            "minLength": (0.3, count()),
            "maxLength": (0.3, lambda: random.choice([0, 1, 2, 5, 40, 300])),
            "pattern": (0.25, pattern),
            "format": (0.15, lambda: random.choice(FORMATS)),
        },
        "array": {
            "items": (0.8, inner),
            "prefixItems": (0.3, lambda: [inner() for _ in range(random.randint(1, 2))]),
            "minItems": (0.3, count(2)),
            "maxItems": (0.4, count()),
            "uniqueItems": (0.05, lambda: random.random() < 0.5),
        },
        "object": {
            "properties": (
                0.75,
                lambda: {name: inner() for name in random.sample(NAMES, random.randint(0, 3))},
            ),
            "required": (0.5, lambda: random.sample(NAMES[:4], random.randint(0, 2))),
            "additionalProperties": (0.4, lambda: random.choice([False, True, inner()])),
            "patternProperties": (0.1, lambda: {random.choice(["^a", "b$", "^[a-c]+$"]): inner()}),
            "propertyNames": (0.1, lambda: random.choice([{"enum": ["a", "b"]}, {"maxLength": 1}])),
            "minProperties": (0.1, count(2)),
            "maxProperties": (0.1, count()),
        },
    }.get(kind, {})
    return {name: make() for name, (chance, make) in chances.items() if random.random() < chance}


def random_part(random: Random, depth: int):
    if depth and random.random() < 0.05:
        return random.random() < 0.7
    kinds = ["null", "boolean", "integer", "number", "string", "string"] + ["array", "object", "object"] * (
        depth < 3
    )
    chosen = random.sample(kinds, random.choice([1, 1, 1, 2]))
    schema = {}
    for kind in chosen:
        schema |= keywords_of(kind, random, depth)
    extra = random.random()
    if random.random() < (0.9 if extra > 0.35 else 0.3):
        schema["type"] = list(dict.fromkeys(chosen)) if len(chosen) > 1 else chosen[0]
    if extra < 0.08:
        schema["enum"] = random.sample(CONSTANTS, 5)
    elif extra < 0.1:
        schema["const"] = random.choice(CONSTANTS)
    elif extra < 0.28 and depth < 3:
        keyword = random.choice(["anyOf", "anyOf", "oneOf", "allOf"])
        schema[keyword] = [random_part(random, depth + 1) for _ in range(random.randint(1, 3))]
    elif 0.28 <= extra < 0.35 and depth:
        schema["$ref"] = random.choice(["#", "#/$defs/a~1b"])
    return schema


def random_schema(random: Random) -> dict:
    return random_part(random, 0) | {"$defs": {"a/b": random_part(random, 2)}}
