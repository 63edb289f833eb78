"""Compiles and installs the extensions. Importing it does not import Paddle."""
