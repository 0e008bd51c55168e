"""Decides whether a stored result or trained model is still valid.

An entry is reused if both conditions hold:

1. Its key matches. The file name is a hash of everything that is known before the computation.
   A changed key gives another file.
   - A result (`results`): the model key, seed, precision and task, and the configuration hash of
     the attack or metric (`keys`).
   - A trained model (`trained_models`): the defense's code, settings, seed, data, precision and
     prerequisites.
2. Its external inputs are unchanged. The files and environment variables that user code reads are
   known only after it has run, so the entry stores a hash of each (`external_inputs`). If they
   cannot be tracked, the next command computes the entry again and overwrites it.

The model key starts as a hash of the weights, attributes and executed code (`model_hash`). That
can miss a change, so `snapshots` also stores outputs and gradients on real and adversarial images,
and assigns a new key to a model that does not reproduce them.

A deployed function has no visible weights. Its key is a hash of its name and the version that the
user gives, which its snapshot checks in the same way. Without a version, the key is random.

User code is hashed by content (`code_hash`). robvib's own code is not: raise the class's `version`
when a defense, attack or metric changes its results, and `keys.HARNESS_VERSION` when verification
does.

A damaged entry counts as missing. Each entry has a file lock, so one worker computes it and the
others wait. The cache directory holds:

    models/     trained models, and the state of interrupted training
    results/    attack, metric and inference results, and the state of interrupted attacks
    features/   the outputs of frozen encoders, for probes and zero-shot prompts
    evidence/   behavior snapshots, as MODEL_HASH/MODEL_KEY/*.npz
    claims/     lock files for the chunks that workers are attacking
"""
