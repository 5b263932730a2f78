"""Tenants: each with its own fleet, catalogue, leader and housekeeping."""
