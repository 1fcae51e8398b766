"""Files of examples -> tokens and labels -> a prepared folder."""
