"""Makes up small training programs from seeds, kills them, and compares them with unbroken runs.

`habits.py` lists what the programs do, and `source.py` writes a choice of habits as Python text.
`attempts.py` runs that text with kills, and `hunt.py` judges the result and reduces a failure.
"""
