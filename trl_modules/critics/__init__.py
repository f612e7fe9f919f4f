"""Keyed critics and the queries on them."""
