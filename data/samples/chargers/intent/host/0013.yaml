max_amps: 16  # its cable is thinner
