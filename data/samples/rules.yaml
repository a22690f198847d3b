default_tolerance_ratio: 0.02
tolerances:
  - {field: /pump/pressure_bar, tolerance_abs: 0.2, unit: bar}
  - {field: /pump/flow_lpm, tolerance_ratio: 0.015, unit: l/min}
  - {field: /network/port, tolerance_abs: 0}
ignore_fields: [/meta/*]
arrays:
  - {field: /sensors, key: id}
  - {field: /network/dns, unordered: true}
