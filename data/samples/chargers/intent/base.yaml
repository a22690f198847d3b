firmware: 3.1.0
volts: 230
cards: [rfid, app, bank]
