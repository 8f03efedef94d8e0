"""Logs each round to TensorBoard during a run. View it with `tensorboard --logdir tensorboard`."""

from torch.utils.tensorboard import SummaryWriter

import cellfed

with SummaryWriter("tensorboard/positioning") as writer:

    def log_round(row):
        for column in ("mean", "worst", "individualized", "uplink_bytes", "emulated_s"):
            if row[column] is not None:
                writer.add_scalar(column, row[column], row["round"])

    result = cellfed.simulate("positioning", set={"rounds": 20}, on_round=log_round)
print(result)
