basic_auth_users:
  prometheus: $2b$04$PRZuH4M6IFtB6gXupyuFzOxY94nLWzd4vwJSoJCokk7GaHUesLNLq
