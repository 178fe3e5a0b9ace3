"""Work done ahead of generating: profiles and placements."""
