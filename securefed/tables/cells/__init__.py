"""Works out what one column's cells mean: numbers, words, codes, percentages or durations. Start at `raw.py`."""
