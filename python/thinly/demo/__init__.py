"""`thinly demo`: one small transformer, trained dense and 2:4."""
