default_tolerance_ratio: 0.02
tolerances:
  - {field: /pump/pressure_bar, tolerance_abs: 0.2, unit: bar}
  - {field: /pump/flow_lpm, tolerance_ratio: 0.015, unit: l/min}
  - {field: /network/port, tolerance_abs: 0}
ignore_fields: [/meta/*]
arrays:
  - {field: /sensors, key: id}
  - {field: /network/dns, unordered: true}
expect:
  - {field: /pump/motor_c, max: 80, unit: °C}
critical_fields: [/pump/pressure_bar, /pump/motor_c]
waivers:
  - {ids: [pump-12], fields: [/network/port], until: 2026-03-10, reason: the old gateway quotes its port}
