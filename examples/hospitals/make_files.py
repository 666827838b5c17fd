"""Write scikit-learn's Wisconsin breast cancer data as the files of three unequal hospitals."""

from pathlib import Path

import polars as pl
from sklearn.datasets import load_breast_cancer

cancer = load_breast_cancer()
patients = pl.DataFrame(cancer.data, schema=cancer.feature_names.tolist())
patients = patients.with_columns(diagnosis=cancer.target_names[cancer.target])

Path("data").mkdir(exist_ok=True)
for name, start, stop in [("north", 0, 300), ("south", 300, 490), ("west", 490, 569)]:
    patients[start:stop].write_csv(f"data/{name}.csv")
