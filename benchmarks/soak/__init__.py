"""Strikes jobs with random faults, and checks that each ends as an undisturbed run does."""
