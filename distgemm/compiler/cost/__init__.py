"""The modelled time, traffic and memory of moves and of schedules."""
