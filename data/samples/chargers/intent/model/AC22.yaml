model: AC22
max_amps: 32
