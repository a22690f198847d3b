"""The release number. The build reads it from here."""

VERSION = "0.11.0"
