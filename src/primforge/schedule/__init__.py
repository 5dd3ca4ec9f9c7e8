"""Schedules: plain functions from a stage and a capability table to kernel IR."""
