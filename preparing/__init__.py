"""Examples -> tokens and labels -> a prepared folder."""
