"""Reads the manual's pages into the code blocks, commands and links that they hold."""

import re
import textwrap

BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def pages(root):
    """The README comes first, as the other pages use what it makes."""
    return ["README.md", *sorted(f"docs/{page.name}" for page in root.glob("docs/*.md"))]


def blocks(text):
    """Pairs of a language and its code."""
    return [(language, textwrap.dedent(code)) for language, code in BLOCK.findall(text)]


def commands(script):
    """A command goes on after a backslash or a pipe, within single quotes, and through a here-document."""
    command = ""
    for line in script.splitlines(keepends=True):
        command += line
        ending = re.search(r"<<-? ?'?(\w+)", command)
        if ending:
            is_whole = line.strip() == ending[1]
        else:
            unquoted = re.sub(r""""[^"]*"|'[^']*'|(?<!\S)#.*""", "", command)
            is_whole = "'" not in unquoted and not unquoted.endswith(("\\\n", "|\n"))
        if is_whole:
            if command.strip() and not command.startswith("#"):
                yield command.strip()
            command = ""
    assert not command, f"a command does not end: {command}"


def links(text):
    """Pairs of a relative path, which is empty for this page, and an anchor."""
    targets = re.findall(r"\]\(([^)\s]+)\)", BLOCK.sub("", text))
    return [target.partition("#")[::2] for target in targets if "://" not in target]


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
