"""What happened: ledger, results.tsv and leaderboard."""
