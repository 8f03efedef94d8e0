"""The built-in columns of rounds.csv. The figures that a method logs follow them."""

ROUND_COLUMNS = (
    *("round", "wall_s", "emulated_s", "selected", "mean", "worst", "uplink_bytes", "downlink_bytes"),
    *("unicast_only_bytes", "airtime_s", "energy_j", "mean_age_s", "individualized", "validation", "global_mean"),
)
