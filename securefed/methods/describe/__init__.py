"""The baseline table: counts, means and gaps by arm, with small cells hidden."""
