"""A small made-up table with text columns, gaps and non-ASCII labels."""

import numpy as np
import pandas as pd


def birds(rows=90):
    random, kind = np.random.default_rng(0), np.arange(rows) % 3
    frame = pd.DataFrame(
        {
            "island": np.array(["North Rock", "Île Sud", "Reef"])[
                (kind + (random.random(rows) < 0.2)) % 3
            ],
            "wing mm": (100 + 9 * kind + random.normal(0, 3, rows)).round(1),
            "mass": (3000 + 400 * kind + random.normal(0, 300, rows)).round().astype(int),
            "bill": (30 - 4 * kind + random.normal(0, 2, rows)).round(2),
            "species": np.array(["Auk", "Pétrel", "Tern"])[kind],
        }
    )
    frame.loc[[4, 40], "bill"] = np.nan
    frame.loc[7, "island"] = None
    return frame
