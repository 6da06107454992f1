"""The README's chart of rewards between 0 and 1, step by step."""

from collections.abc import Iterable
from statistics import mean

from charts import BLUE, INK, text

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 560, 320, 48, 490, 60, 272
COLOURS = [BLUE, "#7a7a7a"]


def reward_svg(curves: dict[str, list[list[float]]], title: str) -> str:
    """`curves` has each program's rewards by seed and step."""
    seeds = next(iter(curves.values()))
    steps = len(seeds[0])

    def x_of(step: int) -> float:
        return LEFT + (RIGHT - LEFT) * (step - 1) / (steps - 1)

    def y_of(reward: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * reward

    def line(rewards: Iterable[float], style: str) -> str:
        points = " ".join(f"{x_of(step):.1f},{y_of(reward):.1f}" for step, reward in enumerate(rewards, 1))
        return f"<polyline points='{points}' fill='none' {style}/>"

    parts = [
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{HEIGHT}' "
        f"viewBox='0 0 {WIDTH} {HEIGHT}' font-family='sans-serif' font-size='13' fill='{INK}'>",
        f"<rect width='{WIDTH}' height='{HEIGHT}' fill='white'/>",
        text(16, 24, title, "font-weight='bold'"),
        text(16, 42, f"The reward of each step's samples. Thick lines are the means of {len(seeds)} seeds."),
        text((LEFT + RIGHT) / 2, HEIGHT - 10, "step", "text-anchor='middle'"),
    ]
    for level in (0, 0.25, 0.5, 0.75, 1):
        parts.append(line([level] * steps, "stroke='#e4e4e4'"))
        parts.append(text(LEFT - 8, y_of(level) + 4, f"{level:g}", "text-anchor='end'"))
    parts += [
        text(x_of(step), BOTTOM + 18, str(step), "text-anchor='middle'") for step in range(1, steps + 1)
    ]
    for index, ((name, runs), colour) in enumerate(zip(curves.items(), COLOURS, strict=True)):
        parts += [line(rewards, f"stroke='{colour}' stroke-opacity='0.3'") for rewards in runs]
        parts.append(line(map(mean, zip(*runs, strict=True)), f"stroke='{colour}' stroke-width='2.5'"))
        parts.append(text(RIGHT + 12, TOP + 14 + 20 * index, name, f"font-weight='bold' fill='{colour}'"))
    return "\n".join([*parts, "</svg>\n"])
