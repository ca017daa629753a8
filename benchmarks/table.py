"""Markdown tables, printed a row at a time, as the docs show them."""


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
