"""The baseline table: counts, means and missing values by arm, with small counts hidden."""
