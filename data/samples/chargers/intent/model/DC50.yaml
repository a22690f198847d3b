model: DC50
max_amps: 125
