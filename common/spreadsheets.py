"""Users' text in files that a spreadsheet may open."""


def spreadsheet_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet might run as a formula."""
    may_run = cell.lstrip().startswith(tuple("=+-@")) or not cell[:1].isprintable()
    return f"'{cell}" if may_run else cell
