"""The flags of a table row, and the explanations that reports print for them."""

EXPLANATIONS = {
    "failed": "the evaluation crashed, so there is no value",
    "damaged_record": "a record that may be this row's is damaged, so its values may be too high",
    "partial": (
        "the run stopped early, so the value is an upper bound on the images stated; "
        "run the same command again to finish"
    ),
    "not_applicable": "this value cannot be measured here; the note says why",
    "weakly_evaluated": "only weak attacks ran, so an accuracy above 0 may be far too high",
    "curve_only": "based on the curve alone; the audit may find a lower accuracy here",
    "fewer_attacks": "fewer membership attacks ran than for another row, so it may leak more",
    "pgd_overrates": "PGD's accuracy is over 2 points above the worst case: do not quote it",
    "one_step_stronger": "FGSM beat PGD, so gradients mislead or PGD's steps are too short",
    "rises_with_eps": "accuracy rose with epsilon, so the attack is not working on this model",
    "label_leaking": "more accurate under FGSM than clean: the perturbation leaks the label",
    "dead_gradients": "the loss has no gradient for some images, which weakens gradient attacks",
    "nan_gradients": "some gradients are NaN, which weakens gradient attacks",
    "no_gradient": "the model is not differentiable, so only the audit can attack it",
    "black_box_stronger": "random search beat the gradients, so they are masked or misleading",
    "survives_unlimited_budget": "gradients failed even with no bound on eps: they are masked",
    "masked": (
        "gradients are masked and no strong attack circumvented that, so the true accuracy may be "
        "far lower"
    ),
    "unconverged": "the search was still finding adversarial examples at its limit",
    "black_box_only": (
        "the function has no surrogate, so only queries attacked it and the true accuracy may be "
        "far lower"
    ),
    "surrogate": "the gradients are a surrogate's, and the deployed function decided each result",
    "surrogate_mismatch": (
        "the surrogate and the function disagree near the decision boundary, so the true accuracy "
        "may be far lower"
    ),
    "labels_only": (
        "the function differs slightly from its surrogate, and its labels cannot show whether that "
        "is rounding noise or a weakness, so the true accuracy may be lower"
    ),
    "query_limit": "the search reached the query limit before it had finished",
    "dynamic": "the model optimises at inference, so it needs an adaptive attack",
    "random": "the model is stochastic, which misleads attacks without EOT; scored on new samples",
    "probabilities": "the model returns probabilities, not logits; robvib attacks their logarithm",
    "training_mode": "the model was in training mode; robvib evaluates it in eval mode",
    "batch_dependent": "an image's output depends on its batch, so the results are unreliable",
    "stateful": "the model keeps state between calls, so its outputs depend on earlier queries",
    "channel_order": "the model is more accurate with its channels reversed, as from RGB to BGR",
    "chance_level": "accuracy is at chance level; check the weights, normalisation and label order",
    "label_order": "the model would be far more accurate with its classes in another order",
    "normalisation": "the model is more accurate on normalised input; give --mean and --std",
    "seen_in_training": "these test images are in MNIST's training set, so the model may know them",
    "test_in_training": "test images are in the training split too, so accuracy is overestimated",
    "generated": "generated corruptions, not comparable with the official files",
    "quoted": "a published value, not measured here",
}

WEAKLY_EVALUATED, CURVE_ONLY = "weakly_evaluated", "curve_only"
DAMAGED_RECORD, PARTIAL = "damaged_record", "partial"
SURROGATE, SURROGATE_MISMATCH, BLACK_BOX_ONLY = "surrogate", "surrogate_mismatch", "black_box_only"
QUERY_LIMIT, LABELS_ONLY = "query_limit", "labels_only"
# A deployed function's attacks had no gradients that are known to match it.
NO_SURROGATE_FLAGS = {SURROGATE_MISMATCH, BLACK_BOX_ONLY, LABELS_ONLY}
# These apply to the clean accuracy too.
DIAGNOSTIC_FLAGS = {
    *(DAMAGED_RECORD, "batch_dependent", "stateful", "seen_in_training", "test_in_training"),
    *("chance_level", "label_order", "normalisation", "channel_order"),
}
# Warnings about one search, which a reliable search clears.
WARNING_FLAGS = {
    "masked",
    "unconverged",
    "survives_unlimited_budget",
    QUERY_LIMIT,
    *NO_SURROGATE_FLAGS,
}
# A row with one of these gets no rank.
UNRANKED_FLAGS = WARNING_FLAGS | {
    *("failed", PARTIAL, WEAKLY_EVALUATED, CURVE_ONLY, "fewer_attacks"),
    *(DAMAGED_RECORD, "batch_dependent", "stateful", "test_in_training"),
}
# These do not remove a rank, but show that one attack overestimates the accuracy.
INEFFECTIVE_ATTACK_FLAGS = {
    *("pgd_overrates", "one_step_stronger", "rises_with_eps", "label_leaking"),
    *("black_box_stronger", "dead_gradients", "nan_gradients"),
}
# These describe how a value was obtained. Every other flag is a warning that it may be wrong.
NOTE_FLAGS = {
    CURVE_ONLY,
    "random",
    "probabilities",
    "generated",
    "quoted",
    "not_applicable",
    SURROGATE,
}


def explain_flag(flag: str) -> str:
    return EXPLANATIONS.get(flag, "set by a plug-in")
