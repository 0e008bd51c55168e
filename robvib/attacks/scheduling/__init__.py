"""The adaptive search behind the attacks `audit` and `curve`.

It spends gradient steps only where they can still change the result. From the top down:

    search.run_search       runs one scheduler on each gradient source, and returns warning flags
    RestartScheduler        decides which images get which optimizer, and for how many steps
    BlackBoxScheduler       does the same for black-box queries, once in each round
    SearchExecutor          runs the optimizers in batches, and records the losses in `SearchState`
    AttackObjective         verifies promising points on the evaluated model, and keeps the best

Each object calls those below it and reads their state, but writes only its own. The audit uses
`FixedEpsilonObjective` with `FixedEpsilonScheduler`, and the curve `MinimumNormObjective` with
`MinimumNormScheduler`. `SchedulerConfig` holds the tuned numbers and the two schedules. To follow a
search, read a schedule in `config`, and then the scheduler methods that it names.

For a deployed function, the sources are its surrogate's, and the function verifies. `near_misses`
then queries it where the two may differ. The session enforces the function's query limit.

A schedule has initial stages, stages that repeat in rounds of increasing length, and final stages.
The audit's rounds stop when another is unlikely to lower the accuracy, and the curve's when the
error of the search is small beside the sampling error. Every model pass runs through `journal`,
which makes the search resumable.

Terms:

    margin       the true class's logit minus another class's; negative if misclassified
    loss         what an optimizer minimizes: the margin (fixed epsilon), or the estimated distance
                 to the decision boundary (minimum norm)
    gap          how far a loss must still fall to improve the verified result: the margin itself,
                 or the fraction by which the estimate exceeds the best verified distance
    gain         the decrease in the number of robust images; for a curve, a weighted equivalent
    active       an image that is still being attacked
    pair         an image and a column of `SearchState.target_classes`; column 0 is untargeted
    restart      a descent from a random point in the ball
    refinement   a descent from an image's best point
    patch reset  a refinement that first undoes a random square of the perturbation
    top          the few images or pairs with the smallest gaps. They run first, and their results
                 decide whether the others run
"""
