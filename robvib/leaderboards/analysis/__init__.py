"""The values, intervals, flags, ranks and comparisons that tables and plots show.

A row is one defense with one configuration, over all its seeds. Mappings keyed by `name` use the
row's display name. Accuracies are in percent.
"""
