"""Runs metrics without attacks, and selects rows of the results."""

import robvib


def run_metrics(model, data, metrics, **options):
    return robvib.bench(model, data, attacks="none", metrics=metrics, **options)


def get_row(results, attack, metric):
    return results[(results.attack == attack) & (results.metric == metric)].iloc[0]
