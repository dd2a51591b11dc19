"""Renders results as text, JSON and the formats that CI systems read. Imports only the model."""
