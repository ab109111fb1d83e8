"""What every analysis of tables needs, whatever its method: statistics, a session, and a result."""
