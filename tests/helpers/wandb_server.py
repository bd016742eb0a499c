"""A stand-in for W&B that tells a resumed run its summary, as the client asks it to."""

import json

from helpers.servers import Wandb


class ResumingWandb(Wandb):
    def resumable(self, name):
        bucket = super().resumable(name)
        return bucket and bucket | {"summaryMetrics": json.dumps(self.summaries.get(name, {}))}

    def has_step(self, step):
        return any(row["step"] == step for rows in [*self.history.values()] for row in rows)
