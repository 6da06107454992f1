"""Turns the rounds into tables. Ratios and shares are taken within each round, and then their median."""

from statistics import median

from rounds import LIMITS, Round
from tables import print_table, summary, verdict
from workloads import ENOUGH_OF_THE_LIMIT, LATHE, MACHINE_RATES, TORCH, WORKLOADS, Workload


def values(rounds: list[Round], who: str, key: str = "tokens_per_s") -> list[float]:
    return [one[who][key] for one in rounds if key in one.get(who, {})]


def speed_ratios(rounds: list[Round], rival: str) -> list[float]:
    return [one[LATHE]["tokens_per_s"] / one[rival]["tokens_per_s"] for one in rounds]


def share_of_limit(workload: Workload, one: Round) -> float:
    ours, limits = one[LATHE], one[LIMITS]
    if workload.gflop_per_token:
        return ours["tokens_per_s"] * workload.gflop_per_token / limits["matmul_gflops"]
    return ours["tokens_per_s"] * ours["weight_bytes"] / 1e9 / limits["read_gb_per_s"]


def limit_cell(workload: Workload, shares: list[float], judged: bool) -> str:
    if not shares:
        return "-"
    text = f"{summary(shares, '{:.0%}')} of {'products' if workload.gflop_per_token else 'bandwidth'}"
    if judged and (least := workload.least_bandwidth_share):
        text += f" ({least:.0%}: {verdict(median(shares) >= least)})"
    return text


def targets(workload: Workload, rival: str, ratio: float, memory_ratio: float, shares: list[float]) -> str:
    results = []
    if least := workload.rivals[rival]:
        at_limit = workload.gflop_per_token and shares and median(shares) >= ENOUGH_OF_THE_LIMIT
        result = "met by share of limit" if ratio < least and at_limit else verdict(ratio >= least)
        results.append(f"{least}x: {result}")
    if most := workload.most_memory_ratio:
        results.append(f"{most:.2f} of the memory: {verdict(memory_ratio <= most)}")
    return "; ".join(results) or "-"


def workload_rows(name: str, rounds: list[Round], counted: bool, judged: bool) -> list[list[str]]:
    """A row for each rival that ran. `counted` says that the arithmetic of the shape is known."""
    workload, peak = WORKLOADS[name], max(values(rounds, LATHE, "peak_gib"))
    has_limit = counted and (workload.gflop_per_token or workload.command == "generate")
    shares = [share_of_limit(workload, one) for one in rounds if has_limit and LIMITS in one]
    ours = [name, summary(values(rounds, LATHE)), limit_cell(workload, shares, judged)]
    rows = []
    for rival in (rival for rival in workload.rivals if rival in rounds[0]):
        ratios, memory, memory_ratio = speed_ratios(rounds, rival), f"{peak:.2f}", 0.0
        if theirs := max(values(rounds, rival, "peak_gib"), default=0):
            memory_ratio = peak / theirs
            memory += f" / {theirs:.2f} = {memory_ratio:.2f}"
        target = targets(workload, rival, median(ratios), memory_ratio, shares) if judged else "-"
        rows.append(
            [*ours, rival, summary(values(rounds, rival)), summary(ratios, "{:.2f}x"), memory, target]
        )
    return rows or [[*ours, "-", "-", "-", f"{peak:.2f}", "-"]]


def print_contest(title: str, results: dict[str, list[Round]], counted: bool, judged: bool) -> None:
    if machine := results.get("machine"):
        rows = [
            [label, *(summary(values(machine, who, key)) for who in (LATHE, TORCH))]
            for label, key in MACHINE_RATES.items()
        ]
        print_table([f"Limits for {title}", LATHE, TORCH], rows)
    names = [name for name in WORKLOADS if name in results and name != "machine"]
    heading = [title, "Lathe, tokens/s", "Share of limit", "Rival", "Tokens/s", "Ratio", "Peak GiB", "Target"]
    print_table(
        heading, [row for name in names for row in workload_rows(name, results[name], counted, judged)]
    )
