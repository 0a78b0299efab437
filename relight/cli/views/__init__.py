"""What the commands print.

All goes through `terminal`: `live` while a run trains, `summary` and `plot` for a stored run,
`comparison` for several, `verdict` for a check, and `as_json` for `--json`. `phrases` formats the
values in them. `report` fills in the page `report.html`.
"""
