"""Markdown tables, printed a row at a time."""


def print_table(title, rows):
    """Print rows that map headings to cells. No rows, no table."""
    for number, row in enumerate(rows):
        if number == 0:
            print(f"\n### {title}\n\n| {' | '.join(row)} |\n|---|{'--:|' * (len(row) - 1)}")
        print(f"| {' | '.join(row.values())} |")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def verdict(met):
    return {"Met": "yes" if met else "**no**"}


def speed_cells(ours, peers, names, scale, target):
    """Each side's time multiplied by `scale`, and our speed-up over the fastest of `peers`."""
    ratio = min(peer.seconds for peer in peers.values()) / ours.seconds
    return {
        ours.name: figure(ours.seconds * scale),
        **{name: figure(peers[name].seconds * scale) if name in peers else "" for name in names},
        "Ratio": f"{figure(ratio)}×",
        "Target": f"{target}×",
        **verdict(ratio >= target),
    }


def loss_cell(*sides):
    """The sides' losses, in the order of their columns."""
    return {"Losses": " / ".join(f"{side.result:.4g}" for side in sides)}
