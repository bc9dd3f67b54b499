"""Oracles and generators that the tests share. Nothing here uses distgemm's own geometry."""
