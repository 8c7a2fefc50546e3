"""Judging a batch's labels: by the posterior, or by one of the papers' algorithms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.defence.looks import LOOKS
from sluice.defence.partition import rpia, spia
from sluice.defence.posterior import REMOVE_ABOVE, Posterior, label_posterior, tempered
from sluice.defence.records import Alarm
from sluice.defence.statistics import is_above
from sluice.report.text import listed
from sluice.stages.detect import Scores
from sluice.stages.screening.alarms import alarm
from sluice.stages.screening.candidates import Candidates
from sluice.stages.screening.findings import Finding, Findings
from sluice.stages.selection import Selection

# The sizes of the papers' best parts: n = 100 and n = 2000 for 10,000 images.
_PART_SIZES = {"spia": 100, "rpia": 5}
_IN_THE_BALANCE = 0.06
_MANY_WRONG = 0.03
_MANY_WRONG_IN_GROUP = 0.15
_SOURCES_NOTED = 20


@dataclass(frozen=True)
class LabelVerdicts:
    posterior: Posterior
    removed: Tensor
    unrepaired: Tensor
    """Perturbed images that look like another class even when washed."""
    drifted: bool


def judge_labels(batch: Candidates, detected: Scores, images: Selection, findings: Findings) -> LabelVerdicts:
    """`images` are the candidates, in their washed form if they have one."""
    calibration, inspector = batch.calibration, batch.calibration.inspector
    washed, perturbed, raw = detected.wash, detected.perturbed, detected.inspector
    scores, positions = raw.clone(), washed.nonzero()[:, 0]
    for within, part in images[positions].by_partition():
        scores[positions[within]] = inspector.members.scores(batch.gauge.features(part))
    likelihoods, after = (
        inspector.stack.log_likelihoods(raw),
        calibration.washed_stack.log_likelihoods(scores),
    )
    # A perturbed image is judged washed. One that was only washed along with its batch is judged in both forms.
    share = (washed.float() + perturbed.float())[:, None] / 2
    windows = [window[~perturbed[window]] for window in batch.windows() if not perturbed[window].all()]

    def weigh() -> Posterior:
        both = tempered(likelihoods.lerp(after, share), batch.labels, calibration.levels.head_accuracy)
        return label_posterior(
            both, batch.labels, floor=calibration.levels.floor, sources=batch.source_groups
        )

    aligned, drifts = raw.clone(), []
    for window in windows:
        features = batch.gauge.features(batch.images[window])
        drifts.append(drift := inspector.drift(features, likelihoods[window]))
        if drift is not None:
            aligned[window] = inspector.members.scores(features - drift)
            likelihoods[window] = inspector.stack.log_likelihoods(aligned[window])

    wrong = weigh().wrong
    for window, drift in zip(windows, drifts, strict=True):
        members = batch.images[window]
        features = batch.gauge.features(members).sub_(0 if drift is None else drift)
        likelihoods[window] = inspector.refitted(
            features, aligned[window], batch.labels[window], wrong[window], batch.shuffled(members)
        )

    doubt = weigh().doubt
    for window in windows:
        again = window[(doubt[window] - 0.5).abs() < 0.5 - _IN_THE_BALANCE]
        likelihoods[again] = (likelihoods[again] + _second_look(batch, again, raw[again])).log_softmax(1)
    posterior = weigh()

    removed = (
        posterior.removed if batch.run.settings.sanitizer == "auto" else _by_parts(batch, scores[..., 0])
    )
    for i in removed.nonzero()[:, 0].tolist():
        if posterior.doubt[i] > REMOVE_ABOVE:
            suggested = batch.classes[posterior.likeliest[i]]
            reason = (
                f"It looks like {suggested!r}, not {batch.classes[batch.labels[i]]!r}: "
                f"the label is wrong with probability {posterior.doubt[i]:.0%}."
            )
        else:
            suggested, reason = None, f"{batch.run.settings.sanitizer.upper()} removed the part that held it."
        findings.add(i, Finding("wrong-label", "quarantined", reason, suggested=suggested))
    return LabelVerdicts(
        posterior,
        removed,
        perturbed & (after.argmax(1) != batch.labels),
        any(drift is not None for drift in drifts),
    )


def _second_look(batch: Candidates, positions: Tensor, scores: Tensor) -> Tensor:
    """Return how the log-likelihoods change when other views of the images are averaged in."""
    inspector, looks, total = batch.calibration.inspector, batch.calibration.levels.looks, scores.clone()
    for features in batch.gauge.features_after(batch.images[positions], *(LOOKS[name] for name in looks)):
        total += inspector.members.scores(features)
    return (total / (len(looks) + 1) - scores) @ inspector.stack.weights


def _by_parts(batch: Candidates, logits: Tensor) -> Tensor:
    settings, accuracy = batch.run.settings, batch.calibration.levels.head_accuracy
    agrees = logits.argmax(1) == batch.labels
    parts = settings.parts or max(1, len(batch) // _PART_SIZES[settings.sanitizer])
    if settings.sanitizer == "spia":
        return spia(agrees, parts=parts, accuracy=accuracy, delta=settings.delta)
    generator = torch.Generator().manual_seed(settings.seed)
    return rpia(
        agrees,
        parts=parts,
        rounds=settings.rounds,
        accuracy=accuracy,
        delta=settings.delta,
        generator=generator,
    )


def label_alarm(batch: Candidates, verdicts: LabelVerdicts) -> Alarm | None:
    """Raise an alarm if more labels are wrong than honest labelling explains, overall or in a group."""
    wrong, usual = verdicts.posterior.wrong, batch.calibration.levels.apparent_wrong

    def worst(names: list[str], groups: Tensor) -> list[str]:
        rates = zip(names, groups.bincount(wrong).tolist(), groups.bincount().tolist(), strict=False)
        high = [(bad / n, name) for name, bad, n in rates if is_above(bad, n, usual + _MANY_WRONG_IN_GROUP)]
        return [f"{name} ({rate:.0%})" for rate, name in sorted(high, reverse=True)]

    classes = worst([repr(name) for name in batch.classes], batch.labels)
    groups = batch.source_groups
    sources = [] if groups is None else worst([_source_name(name) for name in batch.sources[0]], groups)
    if not (classes or sources or is_above(float(wrong.sum()), len(batch), usual + _MANY_WRONG)):
        return None
    count = int(verdicts.removed.sum())
    message = (
        f"About {wrong.mean():.0%} of the labels are wrong, and {count:,} images are quarantined for it."
    )
    message += f" Most under: {listed(classes)}." if classes else ""
    message += f" Most from: {listed(sources)}." if sources else ""
    concerned = (verdicts.removed | verdicts.posterior.removed).nonzero()[:, 0]
    return alarm(batch, "wrong-labels", message, concerned, verdicts.posterior.doubt)


def source_notes(batch: Candidates, wrong: Tensor) -> list[str]:
    names, groups = batch.sources
    if names in ([], [None]):
        return []
    rates = sorted(
        zip((groups.bincount(wrong) / groups.bincount()).tolist(), map(_source_name, names), strict=True)
    )
    worst = ", ".join(f"{name} {rate:.1%}" for rate, name in rates[::-1][:_SOURCES_NOTED])
    return [f"Wrong labels by source, the highest first: {worst}."]


def _source_name(name: str | None) -> str:
    return "no source" if name is None else repr(name)
