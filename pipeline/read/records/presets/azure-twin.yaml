# The rules of --preset azure-twin. Your own rules files are laid over them.

# A device reports more than is desired of it, but an element too many in an array is drift.
allow_unexpected: members
# Enough for two sides of 32 KB, at two bytes a value.
max_fields: 40000
# An IoT Edge gateway that is one deployment behind has drifted, whatever the default tolerance.
tolerances:
  - {field: /lastDesiredVersion, tolerance_abs: 0}
