"""Whether a column is better higher or lower, where its name settles that."""

import re
from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["min", "max"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_HIGHER = _words("""
    acc accuracy auc aucpr aucroc auprc aupr auroc bertscore bleu chrf ccc cider corr corrcoef
    correlation dice elbo fbeta fscore iou jaccard kappa kendall likelihood mcc meteor miou mrr
    ndcg pearson pearsonr pesq prauc precision psnr r2 recall reward rocauc rouge rougel sacrebleu
    sdr sensitivity similarity snr spearman spearmanr specificity ssim stoi tpr
""")
_LOWER = _words("""
    bce bpb bpc bpd brier ce cer cost crps dist distance divergence ece eer epe err error errors
    fid fnr fpr gap hausdorff hinge huber kid kl kld logloss loss losses lpips mae mape mase mmd
    mpjpe mse msle nll nmse nrmse penalty perplexity pinball ppl regret rms rmsd rmse rmsle smape
    wape wer xent
""")
# These have other meanings too, as in "depth_map" and "acc_l2", and so give way to those above.
_OFTEN_HIGHER = _words("ap ar em hit hits map mar")
_OFTEN_LOWER = _words("l1 l2")
# These turn a score round, or may not: "neg_loss" can be the loss on negative pairs.
_REVERSING = _words("""
    decrease drop gain improvement increase inv inverse minus neg negative reduction skill
""")
_OF_SPREAD = _words("delta diff std var variance")
_PHRASES = {
    **dict.fromkeys(("exact match", "explained variance", "r squared"), "accuracy"),
    **dict.fromkeys(("cross entropy", "grad norm", "bits per"), "loss"),
    **dict.fromkeys(("neg log likelihood", "negative log likelihood"), "loss"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")


def mode_by_name(column: str) -> Mode | None:
    """None unless it is named as one of the usual scores. A label such as "val/" does not count."""
    label, _, name = column.partition("/") if "/" in column else ("", "", column)
    if label in ("time", "memory"):
        return "min"
    if negated := re.fullmatch(r"\s*1?\s*-(.+)", name):
        mode = mode_by_name(f"/{negated[1]}")
        return mode and ("min" if mode == "max" else "max")
    # "valAcc" has two words, and "mAP" and "mIoU" have one.
    by_case, whole = _WORD.findall(name), re.findall(r"[A-Za-z]+\d*", name)
    return _mode_of(by_case) or (None if _is_reversed(by_case) else _mode_of(whole))


def _is_reversed(words: list[str]) -> bool:
    return any(word.lower() in _REVERSING for word in words)


def _mode_of(found: list[str]) -> Mode | None:
    text = " ".join(found).lower()
    for phrase, word in _PHRASES.items():
        text = text.replace(phrase, word)
    words = [_stem(word) for word in text.split()]
    higher = [place for place, word in enumerate(words) if word in _HIGHER]
    lower = [place for place, word in enumerate(words) if word in _LOWER]
    if _is_reversed(words):
        return None
    if lower:  # The last word is the noun, as in "dice_loss" and "error_detection_f1".
        return "min" if words[0] == "loss" or not higher or lower[-1] > higher[-1] else None
    if not _OFTEN_LOWER.isdisjoint(words):
        return None if higher else "min"
    is_score = bool(higher) or not _OFTEN_HIGHER.isdisjoint(words[:1] + words[-1:])
    return "max" if is_score and _OF_SPREAD.isdisjoint(words) else None


def _stem(word: str) -> str:
    if re.fullmatch(r"(f|top)\d+", word):
        return "accuracy"
    return word if word in _OFTEN_LOWER or word in _HIGHER else word.rstrip("0123456789")
