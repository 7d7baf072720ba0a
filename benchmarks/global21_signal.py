"""Tanh models a second of one core's time; with HPCSIM_TEST_DATA set, also their distance from ARES."""

import os
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from hpcsim.global21.signal import TANH_FIDUCIAL, tanh_signal

MODELS, REPEATS = 10_000, 7


def main() -> None:
    frequency = np.linspace(20, 160, 1024)
    parameters = np.random.default_rng(0).uniform(0.5, 1.5, (MODELS, 7)) * list(TANH_FIDUCIAL.values())
    for dtype in (np.float32, np.float64):
        tanh_signal(frequency, parameters[0], dtype=dtype)  # CAMB runs once a process
        rates = []
        for _ in range(REPEATS):
            start = time.process_time()
            tanh_signal(frequency, parameters, dtype=dtype)
            rates.append(MODELS / (time.process_time() - start))
        print(f"{dtype.__name__}: median {np.median(rates):,.0f} models/s, best {max(rates):,.0f}")
    rounding = tanh_signal(frequency, parameters) - tanh_signal(frequency, parameters, dtype=np.float64)
    print(f"float32, the default, is within {1000 * np.abs(rounding).max():.4f} mK of float64")
    if data := os.environ.get("HPCSIM_TEST_DATA"):
        models = np.loadtxt(Path(data, "ares/parameters.csv"), delimiter=",", skiprows=1)[:, 1:]
        frequency, *ares_mk = np.loadtxt(Path(data, "ares/dTb_mK.csv"), delimiter=",", skiprows=1).T
        worst = np.abs(1000 * tanh_signal(frequency, models) - ares_mk).max()
        print(f"largest difference from {len(models)} ARES models: {worst:.3f} mK")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
